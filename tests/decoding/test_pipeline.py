"""Requests don't affect each other, and bad input is refused by name."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import draftline
from draftline import DeviceError, DraftlineError, OptionError, PromptError
from support.bundles import STORY, export
from support.scripted import ScriptedDevice, byte_pipeline, chaotic

OTHER = "the ships that sailed"


@pytest.fixture
def pipeline(tiny_bundle):
    with draftline.load(tiny_bundle(), threads=1) as loaded:
        yield loaded


@pytest.fixture
def fresh(tiny_bundle):
    def generate(prompt, **options):
        with draftline.load(tiny_bundle(), threads=1) as loaded:
            return loaded.generate(prompt, drafter="none", **options).token_ids

    return generate


def test_a_seed_gives_one_text_whatever_ran_between(pipeline, fresh):
    expected = {seed: fresh(STORY, temperature=1, seed=seed) for seed in (0, 7)}
    assert expected[0] != expected[7]
    for seed in (0, 7, 0, 7):
        assert pipeline.generate(STORY, temperature=1, seed=seed).token_ids == expected[seed]
        pipeline.generate(OTHER, temperature=1, max_tokens=20)


def test_rejection_reproduces_at_a_fixed_length(pipeline):
    options = draftline.Options(temperature=1, seed=0, acceptance="rejection", draft_length=3)
    first = pipeline.generate(STORY, options)
    pipeline.generate(OTHER, options, draft_length=None)
    assert pipeline.generate(STORY, options).token_ids == first.token_ids


def test_an_unseeded_answer_reports_the_seed_that_repeats_it(pipeline):
    first, second = (pipeline.generate(STORY, temperature=1) for _ in range(2))
    assert first.seed != second.seed
    assert pipeline.generate(STORY, temperature=1, seed=first.seed).text == first.text


def test_an_abandoned_stream_affects_nothing_and_can_resume(pipeline, fresh):
    abandoned = pipeline.stream(STORY)
    head = [next(abandoned).token_id for _ in range(40)]
    assert pipeline.generate(OTHER).token_ids == fresh(OTHER)
    with ThreadPoolExecutor(1) as pool:
        head += [next(abandoned).token_id for _ in range(40)]
        assert pool.submit(pipeline.generate, OTHER).result(60).token_ids == fresh(OTHER)
    assert head + [chunk.token_id for chunk in abandoned] == fresh(STORY)


def test_threads_share_a_pipeline(pipeline, fresh):
    prompts = [STORY, OTHER, "a story", "the keeper"] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(pipeline.generate, prompts))
    assert [result.token_ids for result in results] == [fresh(p) for p in prompts[:4]] * 2


def test_closing_a_stream_cancels_it(pipeline):
    with pipeline.stream(STORY, drafter="none") as stream:
        next(stream)
        with pytest.raises(DraftlineError, match="no result"):
            _ = stream.result
    assert list(stream) == []
    assert (stream.result.finish_reason, stream.result.stats.rounds) == ("cancelled", 1)


def test_another_thread_can_cancel_a_prefill():
    def cancel_once(rows):
        closer = threading.Thread(target=stream.close)
        closer.start()
        closer.join()
        return 0

    target = ScriptedDevice(chaotic(), cost=cancel_once)
    stream = byte_pipeline(target).stream([1] * 100)
    assert list(stream) == []
    assert (target.prefilled, target.widths) == (target.limits.prefill_chunk, [])


def test_a_closed_pipeline_says_so(pipeline):
    stream = pipeline.stream(STORY)
    pipeline.close()
    for use in (lambda: next(stream), lambda: pipeline.generate(STORY)):
        with pytest.raises(DraftlineError, match="closed"):
            use()


def test_numpy_values_are_taken(pipeline):
    result = pipeline.generate(np.array([5, 6]), max_tokens=np.int64(3), temperature=np.float32(0))
    assert result.token_ids == pipeline.generate([5, 6], max_tokens=3).token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "max_tokens must be an integer of at least 1"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"min_p": -0.1}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"frequency_penalty": -3}, "frequency_penalty"),
        ({"logit_bias": {320: 1}}, "token 320, and the model has 320"),
        ({"logit_bias": {"5": 1}}, "token id in logit_bias"),
        ({"logit_bias": {5: 101}}, r"logit_bias\[5\]"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a", ""]}, "stop"),
        ({"logprobs": 21}, "logprobs"),
        ({"drafter": "lokup"}, "did you mean 'lookup'"),
        ({"drafter": ["model"]}, "drafter"),
        ({"draft_length": 16}, "16 is above this bundle's max-draft of 15"),
        ({"draft_length": 2, "drafter": "none"}, "needs a drafter"),
        ({"acceptance": "typical"}, "coupled, rejection"),
        ({"temprature": 1}, "did you mean 'temperature'"),
    ],
)
def test_a_bad_option_is_refused_by_name(pipeline, options, message):
    with pytest.raises(OptionError, match=message):
        pipeline.stream(STORY, **options)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        ({"role": "user", "content": "hi"}, "not dict"),
        ([5, 320], "320"),
        ([5, -1], "-1"),
        (["a", "b"], "not a token id"),
        ([{"content": "hi"}], "message 0 needs a 'role'"),
        ([*STORY, {"role": "user"}], "message 1 needs a 'content'"),
        ("\ud800", "Unicode"),
    ],
)
def test_a_bad_prompt_is_refused(pipeline, prompt, message):
    with pytest.raises(PromptError, match=message):
        pipeline.stream(prompt)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threads": 0}, "threads"),
        ({"cache_slots": 0}, "cache_slots"),
        ({"max_context": 513}, "513 is above the 512 positions that this model takes"),
        ({"cache_memory": "lots"}, "cache_memory must be a size, such as 2GB"),
        ({"cache_memory": float("nan")}, "cache_memory must be a size"),
        ({"cache_memory": 0}, "cache_memory must be a size"),
        ({"cache_memory": "1kB"}, "one context of 512 tokens needs"),
        ({"cache_memory": "1GB", "cache_slots": 2}, "give only one"),
    ],
)
def test_a_bad_setting_is_refused(tiny_bundle, settings, message):
    with pytest.raises(OptionError, match=message):
        draftline.load(tiny_bundle(), **settings)


def test_a_bundle_with_no_draft_still_looks_up(tmp_path, tiny_target):
    with draftline.load(export(tmp_path / "solo", tiny_target)) as pipeline:
        assert pipeline.drafters == ["lookup"]
        assert pipeline.generate([5, 6, 5, 6, 5], draft_length=2).stats.drafted > 0
        with pytest.raises(OptionError, match="--draft"):
            pipeline.generate(STORY, drafter="model")


def test_missing_kernels_are_announced(tiny_bundle, monkeypatch, caplog):
    monkeypatch.setattr("draftline.devices.cpu.library.find_library", lambda: None)
    with draftline.load(tiny_bundle()) as pipeline:
        assert len(pipeline.generate(STORY, max_tokens=3).token_ids) == 3
    assert "stock operators, because Draftline was installed without its kernels" in caplog.text
    monkeypatch.setenv("DRAFTLINE_KERNELS", "avx2")
    with pytest.raises(DeviceError, match="DRAFTLINE_KERNELS can't be 'avx2' here"):
        draftline.load(tiny_bundle())
