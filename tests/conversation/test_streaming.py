"""Arguments reach the client while they are written, as the same JSON wherever tokens end."""

import json

import pytest

from conversation.helpers import allows, calls_in, shape_of, tool
from draftline.conversation.calls import FORMS
from draftline.conversation.calls.form import Call
from draftline.conversation.source import Source
from draftline.conversation.splitter import Splitter

TEXT = {"type": "string"}
POEM = 'The "river" runs\npast the mill, \\ it\'s <b>old</b> 🙂 ' * 8
PAGES = {"type": "array", "items": {"type": "object", "additionalProperties": TEXT}}
LONG = {
    "text": (TEXT, POEM),
    "optional text": ({"anyOf": [TEXT, {"type": "null"}]}, "None" + "x" * 400),
    "text or number": ({"type": ["string", "number"]}, f"12 {POEM}"),
    "bounded text": (TEXT | {"maxLength": 5000}, POEM),
    "any value": ({}, POEM),
    "nested": (PAGES, [{"title": "a", "body": POEM}]),
    "text or list": ({"anyOf": [TEXT, PAGES]}, [{"body": POEM}]),
    "many items": ({"type": "array"}, [[n, None, True] for n in range(50)]),
}


def pieces_of(shape, text, size):
    splitter = Splitter(shape)
    pushed = (splitter.push(text[at : at + size]) for at in range(0, len(text), size))
    return [call["function"]["arguments"] for parts in pushed for call in parts.tool_calls]


@pytest.mark.parametrize("kind", LONG)
@pytest.mark.parametrize("name", FORMS)
def test_a_long_argument_comes_in_short_pieces(name, kind):
    schema, value = LONG[kind]
    shape = shape_of(FORMS[name], [tool("f", v=schema)])
    text = FORMS[name].write([Call("f", {"v": value})])
    pieces = pieces_of(shape, text, 3)
    assert allows(shape, text)
    assert json.loads(whole := "".join(pieces)) == {"v": value}
    assert max(map(len, pieces)) <= 16
    assert all("".join(pieces_of(shape, text, size)) == whole for size in (1, 7, len(text)))


def test_the_only_tools_arguments_dont_wait_for_its_name():
    shape = shape_of(FORMS["tagged JSON"], [tool("f", v=TEXT)])
    text = f"<tool_call>{json.dumps({'arguments': {'v': POEM}, 'name': 'f'})}</tool_call>"
    assert calls_in(shape, text) == [("f", {"v": POEM})]
    assert max(map(len, pieces_of(shape, text, 3))) <= 3


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("kind", LONG)
@pytest.mark.parametrize("name", ["tagged JSON", "XML", "Gemma", "LFM2"])
def test_the_text_that_is_copied_grows_with_its_length(name, kind, at_once, monkeypatch):
    copied, unread = [], Source.unread

    def counted(source):
        copied.append(len(text := unread.fget(source)))
        return text

    monkeypatch.setattr(Source, "unread", property(counted, unread.fset))
    schema, value = LONG[kind]
    text = FORMS[name].write([Call("f", {"v": value * 10})])
    pieces_of(shape_of(FORMS[name], [tool("f", v=schema)]), text, len(text) if at_once else 3)
    assert sum(copied) < 3 * len(text)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"\ud83d\ude42 \ud83d!"', "🙂 \ufffd!"),
        (r"'\U0001f642 \x41 \q \u12'", "🙂 A \\q \\u12"),
        ("{'a': None, \"b\": [true, False]}", {"a": None, "b": [True, False]}),
        ("1e999", float("inf")),
    ],
)
def test_pythons_spellings_become_json(written, value):
    shape = shape_of(FORMS["LFM2"], [tool("f", v={})])
    text = f"<|tool_call_start|>[f(v={written})]<|tool_call_end|>"
    assert allows(shape, text) and calls_in(shape, text) == [("f", {"v": value})]
    assert "Infinity" not in "".join(pieces_of(shape, text, 1))
