"""Each form of call: found from its template, allowed by its grammar, and read back.

DRAFTLINE_TEST_TEMPLATES may name a folder of published templates, to check each of those too.
"""

import json
import os
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from conversation.helpers import (
    allows,
    calling,
    calls_in,
    rendered,
    said,
    shape_of,
    split,
    split_every_way,
    tool,
    traits_of,
)
from conversation.templates import TEMPLATES, template
from draftline.conversation.calls import FORMS, TAGGED_JSON
from draftline.conversation.calls.form import Call
from draftline.conversation.thoughts import THINKING_MARKS
from draftline.errors import OptionError

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
PLACE = {
    "type": "object",
    "properties": {"x": {"type": "number"}, "tags": {"type": "array", "items": TEXT}},
}
TOOLS = [
    tool(
        "write", ["path"], path=TEXT, limit=NUMBER, zip=TEXT, force={"type": "boolean"}, place=PLACE
    ),
    tool("write_all"),
]
ARGUMENTS = {
    "zip": "0150",
    "limit": -3,
    "force": True,
    "place": {"tags": ["a", "b c"], "x": 1.5},
    "path": "Å, {b}: 7",
}
AWKWARD = ARGUMENTS | {"path": 'say "hi" \\ it\'s\n\n</tool_call> )]} ', "zip": "12"}
BARE = FORMS["bare JSON"]


def written_calls(traits, calls):
    """What the template makes of an assistant's turn, from where its calls begin."""
    messages = [said("user", "the question"), calling(*calls)]
    text = rendered(traits, messages, tools=TOOLS, add_generation_prompt=False).rpartition(
        "the question"
    )[2]
    return text[text.index(traits.form.opening or "{") :]


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_call_that_the_template_writes_is_allowed_and_reads_back(family):
    form, source = TEMPLATES[family]
    traits = traits_of(source)
    assert traits.form is FORMS[form]
    calls = [("write", AWKWARD), ("write_all", {})][: 1 if traits.form is BARE else 2]
    text = written_calls(traits, calls).removesuffix("</s>")
    for choice in ("auto", "required"):
        shape = shape_of(traits.form, TOOLS, tool_choice=choice)
        assert calls_in(shape, text) == calls
        assert allows(shape, text)
    assert not allows(shape, text.replace("write", "erase", 1))
    assert not allows(shape, text.replace("limit", "other", 1))
    assert traits.form is BARE or not allows(
        shape_of(traits.form, TOOLS, parallel_tool_calls=False), text
    )


@pytest.mark.parametrize("family", TEMPLATES)
def test_tools_calls_results_and_later_system_messages_all_reach_the_prompt(family):
    check_conversation(traits_of(TEMPLATES[family][1]))


def check_conversation(traits, keeps_its_start=True):
    messages = [said("system", "be brief"), said("system", "be kind"), said("user", "the question")]
    earlier = ""
    for turn in range(3):
        result = said("tool", f"result-{turn}", tool_call_id="call_0")
        messages += [
            calling(("write", {"path": f"file-{turn}"})),
            result,
            said("system", f"note-{turn}"),
        ]
        text = rendered(traits, messages, tools=TOOLS)
        for part in (
            "be brief",
            "be kind",
            "write_all",
            f"file-{turn}",
            f"result-{turn}",
            f"note-{turn}",
        ):
            assert part in text
        assert text.startswith(earlier) or not keeps_its_start
        earlier = text.rpartition(f"note-{turn}")[0]


PUBLISHED = sorted(Path(os.environ.get("DRAFTLINE_TEST_TEMPLATES", "/nowhere")).rglob("*.jinja"))


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_template(path):
    traits = traits_of(path.read_text())
    check_conversation(traits, keeps_its_start=False)
    text, shape = written_calls(traits, [("write", ARGUMENTS)]), shape_of(traits.form, TOOLS)
    assert [(name, json.loads(given)) for name, given in split_every_way(shape, text)[2]] == [
        ("write", ARGUMENTS)
    ]
    end = next(end for end in range(len(text) + 1) if split(shape, text[:end])[3])
    assert allows(shape, text[:end])


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(-1e6, 1e6)
    | st.text("a\"'\\\n é🙂{}[],:", max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text("ab_", min_size=1, max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=25)
@given(value=VALUES)
def test_any_value_survives_each_form(name, value):
    form, arguments = FORMS[name], {"value": [value]}
    shape, text = (
        shape_of(form, [tool("f", value={"type": "array"})]),
        form.write([Call("f", arguments)]),
    )
    assert calls_in(shape, text) == [("f", arguments)]
    assert allows(shape, text)


class Stop(BaseModel):
    city: Literal["Oslo", "Lima"]
    nights: int | None = Field(None, ge=0)
    then: "Stop | None" = None


class Trip(BaseModel):
    stops: list[Stop]
    by: Literal["sea", "air"] = "sea"
    note: str | None = None
    extras: dict[str, int] = {}
    pair: tuple[int, Stop] | None = None


@pytest.mark.parametrize("name", FORMS)
def test_pydantics_schemas_take_keys_in_any_order(name):
    form = FORMS[name]
    shape = shape_of(
        form, [{"name": "plan", "parameters": Trip.model_json_schema()}], tool_choice="plan"
    )
    stop = {"then": {"nights": None, "city": "Lima"}, "nights": 2, "city": "Oslo"}
    good = {
        "note": None,
        "extras": {"k": 1},
        "by": "air",
        "stops": [stop],
        "pair": [1, {"city": "Oslo"}],
    }
    assert allows(shape, text := form.write([Call("plan", good)]))
    assert calls_in(shape, text) == [("plan", good)]
    for bad in (
        {"by": "air"},
        good | {"by": "car"},
        {"stops": [{"nights": 1}]},
        {"stops": [stop | {"nights": -1}]},
    ):
        assert not allows(shape, form.write([Call("plan", bad)]))


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name":"write","arguments":{"limit":1,"path":"a"}}</tool_call>',
        '<tool_call>\n{\n  "arguments" : {\n    "limit": 1,\n    "path": "a"\n  },\n'
        '  "name": "write"\n}\n</tool_call>',
        'Sure.\n\n<tool_call>  { "name": "write", '
        '"parameters": {"path": "a" , "limit": 1} }\r\n</tool_call>',
    ],
)
def test_any_spacing_and_order(text):
    shape = shape_of(TAGGED_JSON, TOOLS)
    assert allows(shape, text) and calls_in(shape, text) == [("write", {"path": "a", "limit": 1})]
    assert not allows(shape, text.replace('"limit"', '"path": "b", "limit"'))


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Robin", "age": 31}',
        '{"name": "write", "age": 31}',
        ' {"na',
        "[1]",
        'Try {"name": "write", "parameters": {}}',
    ],
)
def test_json_that_is_not_a_bare_call_stays_an_answer(text):
    shape = shape_of(BARE, TOOLS)
    assert allows(shape, text) and split_every_way(shape, text) == ("", text, [], False)


def test_a_bare_call_needs_no_spaces_and_may_state_its_type():
    for start in ('{"name":', ' {"type": "function", "name": '):
        text, shape = start + '"write","parameters":{"path":"a"}}', shape_of(BARE, TOOLS)
        assert allows(shape, text) and calls_in(shape, text) == [("write", {"path": "a"})]


@pytest.mark.parametrize("name", FORMS)
def test_an_answer_that_is_cut_anywhere_loses_nothing_and_ends_on_no_call(name):
    shape, text = shape_of(FORMS[name], TOOLS), FORMS[name].write([Call("write", {"path": "abc"})])
    for end in range(len(text)):
        _, content, calls, ended = split(shape, text[:end])
        assert not ended and (content == text[:end]) != bool(calls)


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_templates_own_null_and_booleans_are_allowed(family):
    traits, nothing = traits_of(TEMPLATES[family][1]), {"type": "null"}
    offered = tool(
        "write",
        strict=True,
        limit={"anyOf": [NUMBER, nothing]},
        speed={"anyOf": [{"enum": ["low", "high"]}, nothing]},
        note={"type": ["string", "null"], "maxLength": 2},
        force={"const": False},
        flags={"type": "array", "items": {"type": ["boolean", "null"]}},
    )
    arguments = dict.fromkeys(["limit", "speed", "note"]) | {"force": False, "flags": [True, None]}
    text = written_calls(traits, [("write", arguments)]).removesuffix("</s>")
    shape = shape_of(traits.form, [offered], tool_choice="required")
    assert allows(shape, text) and calls_in(shape, text) == [("write", arguments)]


@pytest.mark.parametrize(
    ("tokens", "form"),
    [
        (["<|tool_call_start|>", "<|tool_call_end|>"], "LFM2"),
        (["<|tool_call>", "<tool_call|>", '<|"|>'], "Gemma"),
        (["<start_function_call>", "<end_function_call>", "<escape>"], "FunctionGemma"),
        (["<|tool_call|>"], "Granite"),
        (["<|tool_call|>", "<|/tool_call|>"], "Phi"),
        (["[TOOL_CALLS]"], "Mistral's list"),
        (["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"], "Mistral"),
        (["<|tool_call_start|>"], "tagged JSON"),
        (["<tool_call>", "</tool_call>"], "tagged JSON"),
    ],
)
def test_a_form_that_only_the_tokenizer_shows(tokens, form):
    listing, silent = traits_of(template(), tokens), traits_of(TEMPLATES["smollm2"][1], tokens)
    assert listing.form is silent.form is FORMS[form]
    assert listing.lists_tools == (form != "tagged JSON")
    assert FORMS[form].opening in rendered(silent, [said("user", "Hi")], tools=TOOLS)
    check_conversation(listing)
    for family in ("qwen3.5", "smollm3", "an unknown form"):
        name, source = TEMPLATES[family]
        assert traits_of(source, tokens).form is FORMS[name]


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": 3, "required": 1},
        {"properties": {"a": {"anyOf": 3}}},
        {"properties": {"a": {}}, "required": 5},
    ],
)
@pytest.mark.parametrize("name", FORMS)
def test_a_malformed_schema_is_no_crash(name, parameters):
    try:
        assert shape_of(FORMS[name], [{"name": "f", "parameters": parameters}]).grammar()
    except OptionError as error:
        assert error.param == "tools"


@pytest.mark.parametrize("marks", THINKING_MARKS)
@pytest.mark.parametrize("is_thinking", [False, True])
def test_a_schema_or_a_call_can_follow_a_thought(marks, is_thinking):
    thought = f"{'' if is_thinking else marks.opening}\nI could <tool_call> it.\n\nYes.\n"
    thought += f"{marks.closing}\n\n"
    call, words = TAGGED_JSON.write([Call("write_all", {})]), "I could <tool_call> it.\n\nYes."
    thinks = {"thinking": marks, "is_thinking": is_thinking, "may_think": not is_thinking}
    for tools, options, rest, expected in [
        (None, {"schema": NUMBER}, "12", ("12", [], False)),
        (TOOLS, {}, "No need.", ("No need.", [], False)),
        (TOOLS, {}, call, ("", [("write_all", "{}")], True)),
        (TOOLS, {"tool_choice": "required"}, call, ("", [("write_all", "{}")], True)),
    ]:
        shape = shape_of(TAGGED_JSON, tools, **options, **thinks)
        assert allows(shape, thought + rest)
        assert split_every_way(shape, thought + rest) == (words, *expected)
        assert allows(shape, rest) != is_thinking
    assert not allows(shape, thought + "No need.")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" <thin", ("", " <thin")),
        ("<think>cut </thi", ("cut </thi", "")),
        ("a <think>b</think>", ("", "a <think>b</think>")),
    ],
)
def test_only_a_thought_at_the_start_is_one(text, expected):
    shape = shape_of(TAGGED_JSON, None, thinking=THINKING_MARKS[0])
    assert split_every_way(shape, text)[:2] == expected
