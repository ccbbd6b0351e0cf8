"""End tokens, stop strings, length limits and split characters, wherever they fall in a block."""

from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline import PromptError
from support.scripted import (
    END,
    ScriptedDevice,
    ScriptedDrafter,
    byte_pipeline,
    held_texts,
    reciting,
    right_for,
)

PROMPT = list(b"> ")
BLOCKS = range(9)


def speaker(text, block, **device):
    """A pipeline that writes `text` and the end token, accepting `block` drafts a round."""
    script = [*PROMPT, *text.encode(), END, *b"never written"]
    target = ScriptedDevice(reciting(script), **device)
    return byte_pipeline(target, [right_for(block, script)]), target


def stream(text, block, **options):
    chunks = speaker(text, block)[0].stream(PROMPT, draft_length=block, **options)
    return [chunk.text for chunk in chunks], chunks.result


@pytest.mark.parametrize("length", range(10))
def test_an_end_token_at_each_place_in_a_block(length):
    text = "abcdefghij"[:length]
    pipeline, _ = speaker(text, 8)
    result = pipeline.generate(PROMPT, draft_length=8)
    assert (result.text, result.finish_reason) == (text, "stop")
    assert result.token_ids == [*text.encode(), END]
    assert held_texts(pipeline) == [[*PROMPT, *text.encode()]]


def test_a_drafter_that_always_proposes_the_end():
    target = ScriptedDevice(reciting([*PROMPT, *b"hello", END]))
    pipeline = byte_pipeline(target, [ScriptedDrafter(lambda tokens: [END] * 4)])
    result = pipeline.generate(PROMPT, draft_length=4)
    assert (result.text, result.stats.accepted) == ("hello", 1)
    assert held_texts(pipeline) == [[*PROMPT, *b"hello"]]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_a_stop_that_completes_at_the_fourth_token(max_tokens, block):
    _, result = stream("abXYcdefghij", block, stop="XY", max_tokens=max_tokens)
    expected = ("abX"[:max_tokens], "length") if max_tokens < 4 else ("ab", "stop")
    assert (result.text, result.finish_reason) == expected
    assert result.stats.new_tokens == len(result.token_ids) == min(max_tokens, 4)


@pytest.mark.parametrize("stops", list(permutations(["f", "cde", "de"])))
def test_the_earliest_stop_in_the_text_wins(stops):
    assert stream("abcdefgh", 8, stop=stops)[1].text == "ab"


@pytest.mark.parametrize("block", BLOCKS)
def test_no_part_of_a_stop_is_streamed_and_an_unfinished_one_is_flushed(block):
    assert "".join(stream("a<b<END>c", block, stop="<END>")[0]) == "a<b"
    chunks, result = stream("a<EN", block, stop="<END>")
    assert chunks == ["a", "", "", "", "<EN"]
    assert result.finish_reason == "stop"


@pytest.mark.parametrize("block", BLOCKS)
def test_characters_that_span_tokens_arrive_whole(block):
    text = "añejo 🦊👩‍👩‍👧 漢字 é"
    assert [chunk for chunk in stream(text, block)[0] if chunk] == list(text)


def test_a_character_cut_by_the_limit_is_marked():
    assert stream("a漢", 2, max_tokens=3)[1].text == "a\N{REPLACEMENT CHARACTER}"


@given(
    text=st.text("ab é🦊", max_size=20),
    stops=st.lists(st.text("ab é🦊", min_size=1, max_size=3), max_size=3),
    block=st.integers(0, 8),
    max_tokens=st.integers(1, 60),
)
def test_streaming_equals_plain_and_a_naive_search(text, stops, block, max_tokens):
    chunks, result = stream(text, block, stop=stops, max_tokens=max_tokens)
    plain_chunks, plain = stream(text, 0, stop=stops, max_tokens=max_tokens)
    assert (chunks, result.finish_reason) == (plain_chunks, plain.finish_reason)

    written = text.encode()[:max_tokens].decode(errors="replace")
    prefixes = (written[:end] for end in range(len(written) + 1))
    stopped = next((prefix for prefix in prefixes if any(s in prefix for s in stops)), None)
    expected = (
        stopped[: min(stopped.find(s) for s in stops if s in stopped)] if stopped else written
    )
    assert "".join(chunks) == result.text == expected
    assert (result.finish_reason == "stop") == (bool(stopped) or len(text.encode()) < max_tokens)


def test_a_prompt_that_fills_the_context_is_refused_before_any_work():
    pipeline, target = speaker("abc", 4, max_context=40)
    for length in (40, 57):
        with pytest.raises(PromptError, match=f"{length} tokens.* 40 "):
            pipeline.stream([1] * length)
    assert target.batches == []


def test_by_default_the_limit_is_the_context():
    pipeline, _ = speaker("x" * 500, 4, max_context=300)
    result = pipeline.generate(PROMPT)
    assert (len(result.token_ids), result.finish_reason) == (298, "length")
