"""Heads in a batch, and on prefixes that another request computed."""

import numpy as np
import pytest

import draftline
from draftline.bundle.head_format import HEAD_NAMES
from draftline.drafters import one_pass, proposals, recurrent
from draftline.program.program import PAGE
from heads.steering import FEW_TOKENS
from support.bundles import open_parts
from support.stepping import assert_pages_returned

STEM = np.random.default_rng(1).integers(3, 320, 2 * PAGE).tolist()


@pytest.fixture
def proposed(monkeypatch):
    """A digest of the logits that a head gave after each text, which must never differ."""
    seen = {}

    def record(tree, node, drafter, logits, confidence=None):
        key, digest = (len(tree.tokens), *tree.sequence(node)), logits.full().tobytes()
        assert seen.setdefault(key, digest) == digest
        proposals.propose(tree, node, drafter, logits, confidence=confidence)

    for module in (one_pass, recurrent):
        monkeypatch.setattr(module, "propose", record)
    return seen


def options_for(name):
    return draftline.Options(max_tokens=20, drafter=name, draft_length=4, logit_bias=FEW_TOKENS)


def counts(result):
    return result.token_ids, result.stats.accepted_by_position, result.stats.drafted_by_position


def cold(loaded, prompt, name):
    loaded.engine.forget_texts()
    return counts(loaded.pipeline.generate(prompt, options_for(name)))


@pytest.mark.parametrize("name", HEAD_NAMES)
@pytest.mark.parametrize("shared", [2 * PAGE, PAGE + 1, PAGE - 1])
def test_prompts_that_share_whole_pages_and_differ_at_the_next_token(
    head_bundle, name, shared, proposed
):
    loaded = open_parts(head_bundle("int8"), threads=1)
    for tail in ([], [7, 8, 9]):
        first, second = ([*STEM[:shared], token, *tail] for token in (5, 6))
        expected = cold(loaded, second, name)
        cold(loaded, first, name)
        warm = loaded.pipeline.generate(second, options_for(name))
        assert (counts(warm), warm.stats.cached_tokens) == (expected, shared)
    assert proposed


@pytest.mark.parametrize("name", HEAD_NAMES)
@pytest.mark.parametrize("max_context", [512, 160], ids=["roomy", "with pauses"])
def test_a_head_drafts_for_all_in_one_pass_as_it_does_alone(
    head_bundle, name, max_context, proposed, monkeypatch
):
    loaded = open_parts(head_bundle("int8"), threads=1, max_context=max_context)
    prompts = [[*STEM[: 12 + n], n] for n in range(5)]
    expected = [cold(loaded, prompt, name) for prompt in prompts]
    device, widest = loaded.devices[name], []
    submit = device.submit
    monkeypatch.setattr(device, "submit", lambda s: widest.append(len(s)) or submit(s))
    loaded.engine.forget_texts()
    assert list(map(counts, loaded.pipeline.generate_many(prompts, options_for(name)))) == expected
    assert max(widest) >= (4 if max_context == 512 else 2)
    assert_pages_returned(loaded.engine)
