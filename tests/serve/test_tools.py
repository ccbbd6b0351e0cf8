"""Tool calls."""

import json

import jsonschema
import pytest
from tokenizers import Tokenizer

from serve.harness import Server, ask, streamed_content
from support.bundles import export
from support.tiny import END, edit_json, write_checkpoint

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 24}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
ARGUMENTS = json.dumps({"city": 'Å "}" \\ </tool_call>'}, ensure_ascii=False)
WEATHER = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


def read_both_ways(server, prepare, **fields):
    """The content, calls and finish reason, on which a stream and a whole answer must agree."""
    request = ask(tools=TOOLS, max_tokens=300) | fields
    prepare()
    choice = server.answer(request)["choices"][0]
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    prepare()
    events, streamed = server.events(request), []
    for event in events:
        for delta in event["choices"][0]["delta"].get("tool_calls", ()):
            if "id" in delta:
                streamed.append({"name": delta["function"]["name"], "arguments": ""})
            streamed[delta["index"]]["arguments"] += delta["function"]["arguments"]
    assert streamed == calls
    assert streamed_content(events) == (choice["message"]["content"] or "")
    assert events[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    pairs = [(call["name"], call["arguments"]) for call in calls]
    return choice["message"]["content"], pairs, choice["finish_reason"]


@pytest.mark.parametrize("block", range(16))
def test_two_calls_arrive_whole_at_every_block_size(server, script, block):
    text = f"<think>Hm.</think>Let me see.{WEATHER}\n{TIME}"
    prediction = {"type": "content", "content": text} if block else None
    drafter = "prediction" if block else "none"
    accepted = server.metric("draftline_accepted_tokens_total")
    assert read_both_ways(
        server, lambda: script(text), prediction=prediction, drafter=drafter, draft_length=block
    ) == ("Let me see.", [("weather", ARGUMENTS), ("time", "{}")], "tool_calls")
    assert server.metric("draftline_accepted_tokens_total") - accepted >= (100 if block else 0)


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("a < b, and <tool_", {}, ("a < b, and <tool_", [], "stop")),
        (TIME, {"tool_choice": "none"}, (TIME, [], "stop")),
        (TIME + TIME, {"parallel_tool_calls": False}, (None, [("time", "{}")], "tool_calls")),
        (WEATHER, {"stop": "city"}, (None, [("weather", '{"')], "stop")),
        (
            TIME,
            {"response_format": {"type": "json_object"}},
            (None, [("time", "{}")], "tool_calls"),
        ),
        (
            '{"a": "<tool_call>"}',
            {"response_format": {"type": "json_object"}},
            ('{"a": "<tool_call>"}', [], "stop"),
        ),
    ],
)
def test_what_counts_as_a_call(server, script, text, fields, expected):
    assert read_both_ways(server, lambda: script(text), **fields) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_that_must_call_writes_valid_arguments(server, seed):
    fields = {"temperature": 1, "seed": seed, "parallel_tool_calls": False}
    choice = {"type": "function", "function": {"name": "weather"}}
    _, [(name, arguments)], reason = read_both_ways(
        server, server.steer, tool_choice=choice, **fields
    )
    assert (name, reason) == ("weather", "tool_calls")
    jsonschema.validate(json.loads(arguments), CITY)
    assert len(read_both_ways(server, server.steer, tool_choice="required", **fields)[1]) == 1


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cant_be_enforced(server):
    parameters = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    for strict, status in ((False, 200), (True, 400)):
        function = {"name": "tag", "parameters": parameters, "strict": strict}
        assert server.send(ask(tools=[{"type": "function", "function": function}])).status == status


def test_a_template_with_bare_json_calls(tmp_path):
    template = (
        "{{ tools | tojson }}{% for message in messages %}<s>{{ message.content }}"
        '{% for call in message.tool_calls %}{"name": "{{ call.function.name }}", '
        '"parameters": {{ call.function.arguments | tojson }}}{% endfor %}</s>{% endfor %}<s>'
    )
    checkpoint = write_checkpoint(tmp_path / "checkpoint", max_position_embeddings=1024)
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    call = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
    with Server(tmp_path, export(tmp_path / "bundle", checkpoint)) as server:

        def read(text, **fields):
            script = [*tokenizer.encode(text).ids, END]
            return read_both_ways(server, lambda: server.steer(script=script), **fields)

        called = (None, [("weather", ARGUMENTS)], "tool_calls")
        assert read(call) == read(call, tool_choice="required") == called
        for text in (f"Write {call}", '{"names": 1}', '{"na'):
            assert read(text) == (text, [], "stop")
        assert server.send(ask(tools=TOOLS, response_format={"type": "json_object"})).status == 400
