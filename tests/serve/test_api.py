"""Fields, chunks, usage and errors."""

import json

import jsonschema
import pytest

import draftline
from serve.harness import CHAT, COMPLETIONS, ask, content, streamed_content

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 10}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def pipeline(bundle):
    with draftline.load(bundle, threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "seed": 7},
        {"temperature": 1.5, "seed": 0, "top_k": 3},
        {"temperature": 1.5, "seed": 0, "top_p": 0.3},
        {"temperature": 1.5, "seed": 0, "min_p": 0.4},
        {"repetition_penalty": 3.0},
        {"presence_penalty": -2, "frequency_penalty": -1.5},
        {"logit_bias": {70: 8}},
        {"temperature": 1, "seed": 3, "acceptance": "rejection", "draft_length": 3},
    ],
)
def test_answers_equal_the_embedded_apis(server, pipeline, options):
    request = ask(**options)
    expected = pipeline.generate(request["messages"], max_tokens=24, **options)
    assert server.ids(request) == expected.token_ids
    assert streamed_content(server.events(request)) == expected.text
    raw = pipeline.generate("the sea", max_tokens=24, **options)
    assert server.ids(request | {"prompt": "the sea"}, COMPLETIONS) == raw.token_ids


def test_each_request_chooses_its_drafter_and_length(server):
    def stats(**fields):
        return server.answer(ask(include_stats=True, **fields))["draftline"]["stats"]

    assert stats(drafter="none")["rounds"] == 24
    fixed = stats(drafter="model", draft_length=2)
    assert list(fixed["drafted_by_drafter"]) == ["model"]
    assert len(fixed["drafted_by_position"]) == 2


def test_the_defaults_are_openais(server, pipeline):
    reply = server.answer({"prompt": ["the sea"], "seed": 5}, COMPLETIONS)
    expected = pipeline.generate("the sea", max_tokens=16, temperature=1, seed=5)
    assert reply["choices"] == [
        {"index": 0, "text": expected.text, "logprobs": None, "finish_reason": "length"}
    ]
    assert (reply["object"], reply["model"]) == ("text_completion", "tiny")
    assert "draftline" not in reply


def test_text_parts_give_the_same_ids_as_their_paragraphs(server):
    parts = [{"type": "text", "text": "Write a "}, {"type": "text", "text": "story."}]
    assert server.ids(ask(parts)) == server.ids(ask("Write a \n\nstory."))


def test_template_variables_reach_the_template(server):
    def prompt_tokens(**fields):
        return server.answer(ask(max_tokens=1, **fields))["usage"]["prompt_tokens"]

    assert prompt_tokens(chat_template_kwargs={"preamble": "123"}) == prompt_tokens() + 3


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_either_token_limit_is_honoured(server, name):
    reply = server.answer(ask(max_tokens=None) | {name: 5})
    assert reply["usage"]["completion_tokens"] == 5
    assert reply["choices"][0]["finish_reason"] == "length"


def test_nulls_unknown_fields_and_neutral_values_change_nothing(server):
    nulls = "stop seed top_p n stream stream_options logprobs tools tool_choice response_format"
    others = {"keep_alive": "5m", "user": "u", "best_of": 1, "top_k": -1, "stop_token_ids": []}
    assert server.ids(ask(**dict.fromkeys(nulls.split()), **others)) == server.ids(ask())


@pytest.mark.parametrize("stop", ["three", [*(f"x{n}" for n in range(19)), "three"]])
def test_one_stop_or_twenty(server, script, stop):
    script("one two three four")
    assert content(server.answer(ask(stop=stop))) == "one two "
    script("one two three four")
    events = server.events(ask(stop=stop))
    assert streamed_content(events) == "one two "
    assert events[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_chunk_has_no_choices_only_when_usage_is_asked_for(server, path):
    request = ask(prompt="the sea")
    plain = server.events(request, path)
    assert all(len(event["choices"]) == 1 and "usage" not in event for event in plain)
    *events, last = server.events(request | {"stream_options": {"include_usage": True}}, path)
    assert all(len(event["choices"]) == 1 and event["usage"] is None for event in events)
    assert [e["choices"][0]["finish_reason"] for e in events[-2:]] == [None, "length"]
    assert len({event["id"] for event in [*events, last]}) == 1
    assert last["choices"] == []
    assert last["usage"] == server.answer(request, path)["usage"]
    assert last["usage"]["total_tokens"] == last["usage"]["prompt_tokens"] + 24


def test_logprobs_spell_the_answer_and_equal_the_embedded_apis(server, pipeline, script):
    request = ask(logprobs=True, top_logprobs=3)
    expected = pipeline.generate(request["messages"], max_tokens=24, logprobs=3).logprobs
    entries = server.answer(request)["choices"][0]["logprobs"]["content"]
    tops = [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries]
    assert tops == [list(entry.top.values()) for entry in expected]
    assert [entry["logprob"] for entry in entries] == [entry.logprob for entry in expected]

    script("é 🌊 海")
    choices = [event["choices"][0] for event in server.events(request)]
    entries = [entry for c in choices if c["logprobs"] for entry in c["logprobs"]["content"]]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "é 🌊 海"


def test_completion_logprobs_give_each_tokens_offset(server, script):
    script(" and the ships")
    reply = server.answer({"prompt": "the sea", "logprobs": 2, "temperature": 0}, COMPLETIONS)
    logprobs = reply["choices"][0]["logprobs"]
    assert "".join(logprobs["tokens"]) == " and the ships"
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert "the sea and the ships".startswith(token, offset)
    assert {len(top) for top in logprobs["top_logprobs"]} == {2}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_drafter_that_proposes_prose_leaves_the_json_as_plain_writes_it(server, temperature):
    request = ask(response_format=JSON_FORMAT, max_tokens=300, temperature=temperature, seed=1)
    plain = content(server.answer(request | {"drafter": "none"}))
    jsonschema.validate(json.loads(plain), SCHEMA)
    prose = {"type": "content", "content": "Certainly! Here is the trip that you asked for."}
    for drafting in ({}, {"drafter": "prediction", "draft_length": 6}):
        reply = server.answer(request | {"prediction": prose} | drafting)
        assert content(reply) == plain
    assert reply["usage"]["completion_tokens_details"]["rejected_prediction_tokens"] > 0


def test_json_object_holds_back_a_target_that_wants_to_go_on(server, script):
    script('{"a": [1, 2]} Anything else?')
    assert content(server.answer(ask(response_format={"type": "json_object"}))) == '{"a": [1, 2]}'


def test_usage_counts_a_predictions_tokens(server, script):
    script("0123456789")
    prediction = {"type": "content", "content": [{"type": "text", "text": "012345678XY"}]}
    reply = server.answer(ask(prediction=prediction, drafter="prediction", draft_length=15))
    assert content(reply) == "0123456789"
    # X and Y are rejected in the first round, and again as what might follow an insertion.
    assert reply["usage"]["completion_tokens_details"] == {
        "accepted_prediction_tokens": 9,
        "rejected_prediction_tokens": 4,
    }


def test_a_conversation_stays_warm_while_others_come_between(server):
    first = ask("0123456789" * 100)
    reply = server.answer(first)
    for other in "ABC":
        server.answer(ask(other * 200))
    turns = [reply["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    usage = server.answer(first | {"messages": first["messages"] + turns})["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= reply["usage"]["prompt_tokens"] - 1


def test_metrics_add_up_to_the_requests_statistics(server):
    def read():
        return [
            server.metric("draftline_drafted_tokens_total", drafter="model"),
            server.metric("draftline_accepted_tokens_total", drafter="model"),
            server.metric("draftline_accepted_by_position_total", position="2"),
            server.metric("draftline_tokens_per_round_sum"),
            server.metric("draftline_decode_tokens_per_second_sum"),
            server.metric("draftline_time_to_first_token_seconds_count"),
            server.metric("draftline_requests_total", outcome="length"),
        ]

    before = read()
    request = ask(drafter="model", draft_length=3, include_stats=True)
    stats = server.answer(request)["draftline"]["stats"]
    expected = [stats["drafted"], stats["accepted"], stats["accepted_by_position"][1]]
    expected += [stats["tokens_per_round"], stats["tokens_per_second"], 1, 1]
    assert [new - old for new, old in zip(read(), before, strict=True)] == pytest.approx(expected)
