"""A request's answer doesn't depend on its neighbours, on the cache or on being paused."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import draftline
from draftline import NumericalError, OptionError
from draftline.drafters.lookup import LookupDrafter
from draftline.drafters.model import ModelDrafter
from draftline.program.program import PAGE
from draftline.sampling.grammar import Grammar
from support.bundles import STORY
from support.scripted import ScriptedDevice, blend, byte_pipeline, chaotic, held_texts
from support.stepping import Stepper

SCHEMA = {"type": "array", "items": {"enum": [1, "sea"]}, "minItems": 6, "maxItems": 9}


def text(seed, length):
    return np.random.default_rng(seed).integers(3, 320, length).tolist()


@pytest.fixture
def load(tiny_bundle):
    return lambda precision="int8", **s: draftline.load(tiny_bundle(precision), threads=1, **s)


@pytest.fixture
def alone(tiny_bundle):
    """alone(prompt, ...) runs on an empty cache."""
    with draftline.load(tiny_bundle(), threads=1) as pipeline:

        def generate(prompt, **options):
            pipeline._engine.forget_texts()
            return pipeline.generate(prompt, **options)

        yield generate


def visible(result):
    return result.token_ids, result.text, result.finish_reason, result.logprobs


def traffic(tokens, longest, drafters):
    """Requests whose prompts share stems, each with its delay and maybe a step to cancel it at."""
    prompts = st.builds(
        lambda stem, kept, tail: [tokens[(stem * i) % len(tokens)] for i in range(kept)] + tail,
        st.integers(1, 2),
        st.integers(0, longest),
        st.lists(st.sampled_from(tokens), min_size=1, max_size=6),
    )
    sampling = st.sampled_from(
        [
            {},
            {"temperature": 1, "seed": 3},
            {"temperature": 0.7, "top_k": 3, "repetition_penalty": 1.3, "seed": 4},
            {"temperature": 1, "seed": 5, "acceptance": "rejection", "draft_length": 3},
        ]
    )
    drafting = st.fixed_dictionaries(
        {
            "drafter": st.sampled_from(drafters),
            "draft_length": st.sampled_from([None, None, 0, 2, 7]),
            "max_tokens": st.integers(1, 40),
            "logprobs": st.sampled_from([None, 2]),
        }
    )
    options = st.builds(lambda first, second: first | second, drafting, sampling)
    cancel_after = st.none() | st.none() | st.integers(0, 12)
    return st.lists(
        st.tuples(prompts, options, st.integers(0, 3), cancel_after), min_size=2, max_size=9
    )


def check_traffic(pipeline, requests, alone):
    stepper, cancellations, now = Stepper(pipeline), [], 0
    for prompt, options, delay, cancel_after in [*requests, (None, None, 13, None)]:
        for now in range(now, now + delay):  # noqa: B020
            for at, sequence in cancellations:
                if at <= now:
                    sequence.cancel()
            stepper.step()
        if prompt:
            sequence = stepper.add(prompt, **options)
            cancellations += [] if cancel_after is None else [(now + cancel_after, sequence)]
    errors = [sequence.error for sequence in stepper.sequences]
    for (prompt, options, _, cancel_after), result in zip(requests, stepper.finish(), strict=True):
        expected = alone(prompt, **options)
        if result.finish_reason == "cancelled":
            assert cancel_after is not None, errors
            assert result.token_ids == expected.token_ids[: len(result.token_ids)]
            continue
        assert visible(result) == visible(expected)
        if options["draft_length"]:
            assert result.stats.accepted == expected.stats.accepted


@settings(max_examples=150)
@given(
    traffic([0, 1, 2, 3], 30, ["auto", "model", "lookup"]),
    st.sampled_from([(4, 4), (4, 4), (1, 8), (None, None), (4, None), (None, 4)]),
    st.sampled_from([1, 2]),
)
def test_any_traffic_through_a_small_cache_on_scripted_models(requests, page_sizes, contexts):
    def pipeline(target_page, draft_page):
        shape = {"max_context": 64, "max_rows": 8, "contexts": contexts}
        target = ScriptedDevice(chaotic(4), page_size=target_page, **shape)
        draft_model = blend(chaotic(4), chaotic(4, seed=1), 0.5)
        draft = ScriptedDevice(draft_model, page_size=draft_page, cost=lambda rows: 0, **shape)
        return byte_pipeline(target, [LookupDrafter(), ModelDrafter(draft)])

    def alone(prompt, **options):
        return pipeline(None, None).generate(prompt, **options)

    check_traffic(shared := pipeline(*page_sizes), requests, alone)
    held_texts(shared)


@pytest.mark.parametrize("precision", ["int8", "int4", "fp32"])
def test_any_traffic_through_a_small_cache_on_real_devices(load, precision):
    with load(precision, max_context=160) as pipeline, load(precision, max_context=160) as other:

        def alone(prompt, **options):
            other._engine.forget_texts()
            return other.generate(prompt, **options)

        @settings(max_examples=25)
        @given(traffic(text(0, 50), 110, ["auto", "model", "lookup"]))
        def check(requests):
            check_traffic(pipeline, requests, alone)

        check()
        assert pipeline._engine.admission.pauses or precision == "fp32"


def test_sixteen_staggered_requests_of_which_half_draft_well(load, alone):
    prompts = [text(n, 6) * 8 if n % 2 else text(n, 48) for n in range(16)]
    # A bias towards its own code word makes an answer that lookup can draft.
    biases = [dict.fromkeys(p[:2], 100) if n % 2 else None for n, p in enumerate(prompts)]
    with load(cache_slots=4) as pipeline:
        stepper = Stepper(pipeline)
        for prompt, bias in zip(prompts, biases, strict=True):
            stepper.add(prompt, max_tokens=60, logit_bias=bias, logprobs=3)
            stepper.step()
        results = stepper.finish()
        assert stepper.engine.totals.segments > 4 * stepper.engine.totals.passes
    for prompt, bias, result in zip(prompts, biases, results, strict=True):
        expected = alone(prompt, max_tokens=60, logit_bias=bias, logprobs=3, drafter="none")
        assert visible(result) == visible(expected)


@pytest.mark.parametrize("rule", [{}, {"acceptance": "rejection", "draft_length": 4}])
def test_one_seed_alone_first_last_and_paused(load, alone, rule):
    options = {"temperature": 1, "seed": 11, "max_tokens": 60} | rule
    expected = alone(STORY, **options).token_ids
    with load(cache_slots=4) as pipeline:
        for place in (0, 7):
            prompts = [STORY if n == place else text(n, 30) for n in range(8)]
            assert pipeline.generate_many(prompts, **options)[place].token_ids == expected
        stepper = Stepper(pipeline)
        sequence = stepper.add(STORY, **options)
        stepper.step_until(lambda: sequence.stats.new_tokens > 20)
        sequence.release()
        stepper.engine.forget_texts()
        assert stepper.finish()[0].token_ids == expected


@pytest.mark.parametrize("length", [None, 5])
def test_a_request_with_a_schema_is_paused_after_its_drafts_have_met_the_grammar(
    load, alone, length
):
    """Pages are taken before drafting, so no pause falls between drafting and verifying. The
    nearest thing is a pause after every round, each with drafts that were never accepted."""
    options = {"json_schema": SCHEMA, "draft_length": length, "temperature": 1, "seed": 2}
    with load(cache_slots=2) as pipeline:
        stepper = Stepper(pipeline)
        for n in range(3):
            stepper.add(text(n, 20), max_tokens=30)
        sequence = stepper.add(STORY, **options)
        while not sequence.has_ended:
            rounds = sequence.stats.rounds
            stepper.step_until(lambda: sequence.stats.rounds > rounds)  # noqa: B023
            sequence.release()
        *others, result = stepper.finish()
    assert visible(result) == visible(alone(STORY, **options))
    assert len(json.loads(result.text)) >= 6
    assert [len(other.token_ids) for other in others] == [30] * 3


@pytest.mark.parametrize("users", [1, 4, 16, 40])
def test_a_fixed_length_accepts_as_many_drafts_as_alone(load, alone, users):
    prompts = [text(0, 40) + text(n, n + 1) for n in range(users)]
    options = {"max_tokens": 40, "drafter": "model", "draft_length": 15 if users == 40 else 4}
    with load(cache_slots=8) as pipeline:
        results = pipeline.generate_many(prompts, **options)
    for prompt, result in zip(prompts, results, strict=True):
        expected = alone(prompt, **options)
        assert result.token_ids == expected.token_ids
        assert result.stats.accepted_by_position == expected.stats.accepted_by_position
    assert sum(result.stats.accepted for result in results)


def test_two_answers_grow_from_one_part_filled_page(load, alone):
    stem = text(0, PAGE + 9)
    with load() as pipeline:
        stepper = Stepper(pipeline)
        first = stepper.add(stem, max_tokens=50, temperature=1, seed=1, draft_length=3)
        stepper.step_until(lambda: first.stats.rounds)
        stepper.add(stem, max_tokens=50, temperature=1, seed=2, draft_length=3)
        results = stepper.finish()
    assert results[1].stats.cached_tokens == len(stem) - 1
    assert results[0].token_ids != results[1].token_ids
    for seed, result in enumerate(results, 1):
        assert result.token_ids == alone(stem, max_tokens=50, temperature=1, seed=seed).token_ids


@pytest.mark.parametrize("fault", ["target logits", "draft logits", "target pass", "draft pass"])
def test_a_fault_in_one_request_fails_only_that_one(fault):
    def model(role):
        def logits(tokens):
            if fault.startswith(role) and tokens[0] == 9 and len(tokens) > 6:
                if fault.endswith("pass"):
                    raise RuntimeError("a planted fault")
                return np.full(32, np.nan)
            return chaotic()(tokens)

        return logits

    target, draft = (ScriptedDevice(model(role), page_size=4) for role in ("target", "draft"))
    stepper = Stepper(byte_pipeline(target, [ModelDrafter(draft)]))
    sequences = [stepper.add([first, 1], max_tokens=20, draft_length=2) for first in (7, 9, 8)]
    results = stepper.finish()
    kind = RuntimeError if fault.endswith("pass") else NumericalError
    assert [type(sequence.error) for sequence in sequences] == [type(None), kind, type(None)]
    healthy = byte_pipeline(ScriptedDevice(chaotic()))
    for first, result in ((7, results[0]), (8, results[2])):
        assert result.token_ids == healthy.generate([first, 1], max_tokens=20).token_ids


def test_a_failed_grammar_fails_only_its_request(load, alone, monkeypatch):
    def allowed(self, written, real=Grammar.allowed):
        if len(written) > 3:
            raise OptionError("the schema can't be enforced: a planted fault")
        return real(self, written)

    monkeypatch.setattr(Grammar, "allowed", allowed)
    with load() as pipeline:
        stepper = Stepper(pipeline)
        failing = stepper.add(STORY, json_schema=SCHEMA)
        stepper.add(text(1, 20), max_tokens=30)
        result = stepper.finish()[1]
    assert "a planted fault" in str(failing.error)
    assert result.token_ids == alone(text(1, 20), max_tokens=30).token_ids
