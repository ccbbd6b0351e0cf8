"""Rollback, the draft model's cache, and the statistics of rounds."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import draftline
from draftline import NumericalError
from draftline.drafters.lookup import LookupDrafter
from draftline.drafters.model import ModelDrafter, ModelSession
from support.bundles import STORY, export
from support.scripted import (
    ScriptedDevice,
    ScriptedDrafter,
    blend,
    byte_pipeline,
    chaotic,
    held_texts,
    reciting,
    right_for,
)


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(np.argmax(np.float32(model(tokens)))))
    return tokens[len(prompt) :]


def free_draft(model, **device):
    return ModelDrafter(ScriptedDevice(model, cost=lambda rows: 0, **device))


@pytest.mark.parametrize(
    ("rate", "length", "expected"), [(0.7, 3, 2.53), (0.8, 5, 3.69), (0.9, 10, 6.86)]
)
def test_tokens_per_round_follow_leviathans_formula(rate, length, expected):
    chance = random.Random(0)
    drafter = ScriptedDrafter(lambda tokens: [int(chance.random() >= rate) for _ in range(length)])
    pipeline = byte_pipeline(ScriptedDevice(lambda tokens: (1, 0)), [drafter])
    runs = [pipeline.generate([0], max_tokens=1000, draft_length=length).stats for _ in range(30)]
    measured = sum(stats.new_tokens for stats in runs) / sum(stats.rounds for stats in runs)
    assert (1 - rate ** (length + 1)) / (1 - rate) == pytest.approx(expected, abs=0.005)
    assert measured == pytest.approx(expected, rel=0.02)
    by_position = np.mean([stats.acceptance_by_position for stats in runs], axis=0)
    np.testing.assert_allclose(by_position, rate ** np.arange(1, length + 1), atol=0.025)


requests = st.tuples(
    st.lists(st.integers(0, 3), min_size=1, max_size=20),
    st.sampled_from(["auto", "model", "lookup"]),
    st.sampled_from([None, None, 1, 3, 7]),
    st.integers(1, 25),
)


@given(
    st.lists(requests, min_size=1, max_size=4),
    st.integers(1, 2),
    st.tuples(st.booleans(), st.booleans()),
    st.integers(5, 50),
    st.sampled_from([None, 1, 4]),
)
def test_rollback_leaves_exactly_the_kept_tokens(sequence, slots, trees, draft_context, page):
    model = chaotic(4)
    target = ScriptedDevice(
        model, contexts=slots, page_size=page, trees=trees[0], max_rows=8, max_context=45
    )
    draft = free_draft(
        blend(model, chaotic(4, seed=1), 0.6),
        contexts=slots,
        page_size=page,
        trees=trees[1],
        max_rows=8,
        max_context=draft_context,
    )
    pipeline = byte_pipeline(target, [LookupDrafter(), draft])
    for prompt, drafter, length, count in sequence:
        result = pipeline.generate(prompt, drafter=drafter, draft_length=length, max_tokens=count)
        assert result.token_ids == greedy(model, prompt, count)
        kept = [*prompt, *result.token_ids[:-1]]
        assert kept in [text[: len(kept)] for text in held_texts(pipeline)]


@pytest.mark.parametrize("page_size", [None, 4])
@pytest.mark.parametrize("trees", [False, True])
def test_every_proposal_comes_from_the_right_context(trees, page_size, monkeypatch):
    """Equal text can't catch a broken draft cache, since the target corrects it."""
    model, checked = chaotic(4, spread=1), []

    class Checked(ModelSession):
        def _propose(self, tree, node, logits):
            assert np.array_equal(logits.full(), np.float32(model(tree.sequence(node))))
            checked.append(node.depth)
            super()._propose(tree, node, logits)

    target = ScriptedDevice(blend(model, chaotic(4, seed=1), 0.2), trees=trees)
    monkeypatch.setattr("draftline.drafters.model.ModelSession", Checked)
    drafter = free_draft(model, trees=trees, page_size=page_size)
    pipeline = byte_pipeline(target, [LookupDrafter(), drafter])
    for length in (None, 5):
        pipeline.generate([0, 1], max_tokens=150, draft_length=length)
    assert len(checked) > 300
    assert max(checked) >= 4


class Saboteur(ModelSession):
    """Spoils the third proposal of every third round, and pauses from token 60 to token 100."""

    spoiled = None

    def frontier(self, tree):
        return [] if 60 <= len(tree.tokens) < 100 else super().frontier(tree)

    def _propose(self, tree, node, logits):
        if node.depth == 2 and len(tree.tokens) % 3 == 0:
            tree.propose(node, "model", {int(logits.top(2)[0][1]): 0.9})
            self.spoiled.add(len(tree.tokens) + 2)
        else:
            super()._propose(tree, node, logits)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_target_as_its_own_draft_is_always_right(tmp_path, tiny_target, monkeypatch, precision):
    monkeypatch.setattr("draftline.drafters.model.ModelSession", Saboteur)
    monkeypatch.setattr(Saboteur, "spoiled", spoiled := set())
    with draftline.load(
        export(tmp_path / "b", tiny_target, tiny_target, precision=precision)
    ) as pipeline:
        stream = pipeline.stream(
            list(range(3, 23)), max_tokens=200, drafter="model", draft_length=4
        )
        sources = [chunk.source for chunk in stream]

    expected = []
    while (length := 20 + len(expected)) < 220:
        right = 0 if 60 <= length < 100 else 2 if length + 2 in spoiled else 4
        expected += ["model"] * min(right, 219 - length) + ["target"]
    assert len(spoiled) > 3
    assert sources == expected


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_prompts_that_end_just_short_of_the_context(tiny_bundle, precision):
    with draftline.load(tiny_bundle(precision), max_context=64) as pipeline:
        for room in range(1, 11):
            prompt = [5, 6, 7, 8, 9, 10, 11, 12] * 8
            plain = pipeline.generate(prompt[room:], drafter="none")
            assert (len(plain.token_ids), plain.finish_reason) == (room, "length")
            for length in (8, None):
                result = pipeline.generate(prompt[room:], draft_length=length)
                assert (result.token_ids, result.finish_reason) == (plain.token_ids, "length")
        assert len(pipeline.generate(STORY[0]["content"], max_tokens=5).token_ids) == 5


def test_a_draft_with_a_shorter_context_hands_over_to_the_target():
    model = chaotic()
    pipeline = byte_pipeline(ScriptedDevice(model), [free_draft(model, max_context=20)])
    chunks = list(pipeline.stream([1, 2], max_tokens=60, draft_length=4))
    assert [chunk.token_id for chunk in chunks] == greedy(model, [1, 2], 60)
    assert chunks[0].source == "model"
    assert {chunk.source for chunk in chunks[20:]} == {"target"}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1}, {"temperature": 1, "acceptance": "rejection"}]
)
def test_logits_that_are_not_finite_are_an_error(value, sampling):
    target = ScriptedDevice(lambda tokens: [1, 2, value if tokens[0] == 2 else 3])
    pipeline = byte_pipeline(target)
    with pytest.raises(NumericalError, match="NaN or infinite"):
        pipeline.generate([2], **sampling)
    assert pipeline.generate([1], max_tokens=2).token_ids == [2, 2]


def test_statistics_count_each_round():
    script = list(b"> abcdefghijklmnop")
    target = ScriptedDevice(reciting(script), cost=lambda rows: 0.5)
    stats = (
        byte_pipeline(target, [right_for(2, script)])
        .generate(script[:2], max_tokens=12, draft_length=3)
        .stats
    )
    assert (stats.rounds, stats.drafted, stats.accepted, stats.tokens_per_round) == (4, 11, 8, 3)
    assert stats.acceptance_by_position == [1, 1, 0]
    assert stats.acceptance_by_drafter == {"scripted": 8 / 11}
    assert (stats.verify_seconds, stats.host_seconds, stats.tokens_per_second) == (2, 0, 6)


def test_a_shared_prefix_is_not_prefilled_again():
    target = ScriptedDevice(chaotic())
    pipeline = byte_pipeline(target)
    first = [1] * 50
    answer = pipeline.generate(first, max_tokens=10).token_ids
    stats = pipeline.generate([*first, *answer, 2, 2, 2], max_tokens=1).stats
    assert (stats.cached_tokens, target.prefilled) == (59, 49 + 3)
    assert pipeline.generate([1] * 10 + [3, 3], max_tokens=1).stats.cached_tokens == 10


def test_slots_keep_conversations_warm_and_drop_the_oldest():
    pipeline = byte_pipeline(ScriptedDevice(chaotic(), contexts=2))

    def visit(name, length):
        return pipeline.generate([0] * 5 + [name] * (length + 1), max_tokens=1).stats.cached_tokens

    assert [visit(1, 100), visit(2, 100), visit(1, 120), visit(2, 110)] == [0, 0, 106, 106]
    assert [visit(3, 100), visit(2, 110), visit(1, 120)] == [5, 115, 5]
