"""A recurrent state rolls back, and is reused, wherever a cache of keys would be."""

import json
import shutil
from dataclasses import replace

import pytest

from draftline import Options
from draftline.api.pipeline import open_streams
from draftline.api.prompts import PromptEncoder
from draftline.devices.base import Segment
from draftline.devices.checks.reference_run import Trail, first_pages, sequence_logits, stacked
from models.families import TOKENS
from support.bundles import export, open_parts
from support.tiny import edit_json

PROMPT = TOKENS[:150]


@pytest.fixture(scope="module", params=["qwen3.5", "lfm2"])
def bundle(request, family_pair, tmp_path_factory):
    """Its draft is the target, so that every draft is accepted."""
    target = family_pair(request.param)[0]
    return export(tmp_path_factory.mktemp("bundles") / "bundle", target, target)


def cold(bundle, prompt, **options):
    with open_parts(bundle).pipeline as pipeline:
        return pipeline.generate(prompt, **{"max_tokens": 12, "drafter": "none"} | options)


def assert_as_cold(bundle, pipeline, prompt):
    result, expected = pipeline.generate(prompt, max_tokens=12), cold(bundle, prompt)
    assert result.token_ids == expected.token_ids
    assert result.stats.log_likelihood == expected.stats.log_likelihood
    return result.stats.cached_tokens


@pytest.mark.parametrize("schedule", [range(9), [3, None, None, 3, 3, None]], ids=str)
def test_the_logits_after_any_number_of_accepted_drafts_are_plain_decodings(bundle, schedule):
    """None is a round that drafts nothing."""
    device = open_parts(bundle).devices["target"]
    expected = sequence_logits(device, PROMPT, widths=[1] * len(PROMPT))
    pages, trail, start = first_pages(device), Trail(device), 40
    trail.prefill(pages, PROMPT[:start])
    for accepted in [*schedule, None]:
        kept = 1 + (accepted or 0)
        tokens = PROMPT[start : start + kept] + [7] * (0 if accepted is None else 8 - accepted)
        segment = Segment.chain(pages, start, tokens, range(kept))
        assert stacked(trail.forward(segment)).tobytes() == expected[start : start + kept].tobytes()
        trail.keep(segment, range(kept))
        start += kept


def test_a_turn_that_ends_inside_an_accepted_block_is_extended_repeated_and_edited(
    bundle, tmp_path
):
    whole = cold(bundle, PROMPT, max_tokens=20).token_ids
    stop = next(at for at in range(11, 16) if whole[at] not in whole[:at])
    bundle = shutil.copytree(bundle, tmp_path / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    edit_json(bundle / "manifest.json", text=manifest["text"] | {"end_tokens": [whole[stop]]})
    pipeline = open_parts(bundle, cache_slots=2).pipeline  # room for two turns' states
    turn = pipeline.generate(PROMPT, max_tokens=20, drafter="model", draft_length=7)
    assert turn.finish_reason == "stop"
    text = PROMPT + whole[: stop + 1]
    assert assert_as_cold(bundle, pipeline, text + TOKENS[200:220]) >= len(text) - 1
    assert assert_as_cold(bundle, pipeline, PROMPT) == len(PROMPT) - 1
    for last in (8, 9):  # the first edit shows where texts part
        reused = assert_as_cold(bundle, pipeline, [*text[:100], last, *text[101:]])
    assert reused == 100


def test_a_history_without_the_last_turns_thinking_reuses_the_prompt(bundle):
    pipeline, opening = open_parts(bundle).pipeline, [11, 12, 13, 14]
    answer = pipeline.generate(PROMPT + opening, max_tokens=60).token_ids
    assert assert_as_cold(bundle, pipeline, PROMPT + answer[40:] + TOKENS[200:220]) == len(PROMPT)


def test_short_requests_do_not_evict_a_long_conversation(bundle):
    pipeline, long = open_parts(bundle).pipeline, TOKENS[:200]
    text = long + pipeline.generate(long, max_tokens=12).token_ids
    for number in range(6):
        pipeline.generate([number + 3] * 5, max_tokens=12)
    assert assert_as_cold(bundle, pipeline, [*text, 7, 8]) >= len(long) - 1


def test_a_hidden_prompt_costs_at_most_a_page_and_a_salt_hides_its_states(bundle):
    parts = open_parts(bundle, cache_slots=2)

    def served(prompt, salt=None):
        options = Options(max_tokens=12, cache_salt=salt)
        encoded = replace(PromptEncoder(parts.tokenizer).encode(prompt, options), is_hidden=True)
        [stream] = open_streams(parts.pipeline, [encoded], options, 1)
        assert [chunk.token_id for chunk in stream] == cold(bundle, prompt).token_ids
        return stream.result.stats.cached_tokens

    served([*PROMPT, 11, 12, 13, 14])
    assert served([*PROMPT, 15, 16]) == 128
    assert served([*PROMPT, 15, 16, 17]) == len(PROMPT) + 1
    assert served([*PROMPT[:140], *[9] * 60], "other") == 0
    assert served([*PROMPT, 15, 16], "other") == 0  # it has the pages, and no state of its own
    assert [served([*PROMPT[:100], last, 9]) for last in (5, 6)] == [0, 96]


def test_more_requests_than_slots_wait_and_stay_exact(bundle):
    prompts = [PROMPT[:60] + TOKENS[at : at + at % 17] for at in range(200, 224)]
    results = open_parts(bundle, cache_slots=2).pipeline.generate_many(prompts, max_tokens=12)
    plain = open_parts(bundle).pipeline
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == plain.generate(prompt, max_tokens=12, drafter="none").token_ids
