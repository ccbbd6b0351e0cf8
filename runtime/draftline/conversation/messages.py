"""Fits a conversation to what its template can write, so that nothing in it is dropped.

A message changes only by what comes before it, so a longer conversation keeps its cached start.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftline.conversation.calls.form import Call
from draftline.conversation.calls.literals import to_json
from draftline.conversation.traits import Traits, with_parts
from draftline.errors import PromptError
from draftline.text.chat import Message

_Entry = dict[str, Any]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which they read."""

_TOOLS_PROMPT = """You can call these tools:
{tools}

To call a tool, write:
{example}

Its result then comes back in <tool_response></tool_response>. Call a tool when you need it, and \
answer in words once you have what you need."""


def checked_message(index: int, message: object) -> _Entry:
    """In transformers' form: content is a string, and a call's arguments are an object."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"message {index} needs a 'role', such as 'user'")
    entry, calls = dict(message), message.get("tool_calls") or ()
    if calls and entry.get("content") is None:
        entry["content"] = ""
    if not isinstance(entry.get("content"), str):
        raise PromptError(f"message {index} needs a 'content' that is a string")
    entry.pop("tool_calls", None)
    if calls:
        entry["tool_calls"] = [_checked_call(index, call) for call in calls]
    if reasoning := next(filter(None, map(entry.get, _REASONING_KEYS)), None):
        entry |= dict.fromkeys(_REASONING_KEYS, reasoning)
    return entry


def _checked_call(index: int, call: object) -> _Entry:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and "name" in function):
        raise PromptError(f"a call in message {index} needs a 'function' with a 'name'")
    arguments = written = function.get("arguments") or {}
    if isinstance(written, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(written)
    if not isinstance(arguments, Mapping):  # as when the answer was cut inside its call
        arguments = {"malformed_arguments": written}
    identity = {"id": call["id"]} if call.get("id") else {}
    return {
        **identity,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def fit_messages(traits: Traits, messages: Sequence[_Entry], variables: _Entry) -> list[Message]:
    """It takes `tools` out of the variables if the template wouldn't list them."""
    fitted: list[_Entry] = []
    ends_with_moved = False
    speakers = [message["role"] for message in messages if message["role"] != "system"]
    takes_first = traits.takes_system and (speakers[-1:] != ["tool"] or traits.keeps_system)
    for message in _with_tools(traits, _with_call_names(messages), variables):
        role = message["role"]
        is_leading = all(m["role"] == "system" for m in fitted[:1] + fitted[-1:])
        entry = _fit(traits, message, takes_first if is_leading else traits.takes_later_system)
        moved = entry["role"] != role
        last = fitted[-1] if fitted else {"role": None}
        # Many templates insist that roles alternate.
        if (
            (last["role"] == entry["role"] == "user" and (moved or ends_with_moved))
            or (last["role"] == entry["role"] == "system" and not traits.takes_later_system)
            or (last["role"] == "tool" and role == "system" and moved)
        ):
            fitted[-1] = {**last, "content": f"{last['content']}\n\n{entry['content']}"}
        else:
            fitted.append(entry)
        ends_with_moved = moved
    return [*map(with_parts, fitted)] if traits.needs_parts else [*fitted]


def _fit(traits: Traits, message: _Entry, takes_system: bool) -> _Entry:
    role, content = message["role"], message["content"]
    if role == "system" and not takes_system:
        return {"role": "user", "content": content}
    if role == "tool" and not traits.shows_results:
        return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
    if "tool_call_id" in message and traits.form.needs_short_ids:
        return {**message, "tool_call_id": _short_id(message["tool_call_id"])}
    if "tool_calls" not in message:
        return message
    if traits.writes_calls:
        return {**message, "tool_calls": [_fit_call(traits, c) for c in message["tool_calls"]]}
    written = traits.form.write([Call(**call["function"]) for call in message["tool_calls"]])
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": content + written
    }


def _fit_call(traits: Traits, call: _Entry) -> _Entry:
    if traits.form.needs_short_ids:
        call = {**call, "id": _short_id(call.get("id"))}
    if traits.needs_arguments_as_text:
        function = call["function"]
        call = {**call, "function": {**function, "arguments": to_json(function["arguments"])}}
    return call


def _short_id(identity: object) -> str:
    """Mistral's templates refuse any but nine letters and digits."""
    text = str(identity)
    return (
        text
        if len(text) == 9 and text.isalnum()
        else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
    )


def _with_call_names(messages: Sequence[_Entry]) -> list[_Entry]:
    """Some templates name the function in its result, and OpenAI's clients send only an id."""
    names: dict[object, str] = {}
    named = []
    for message in messages:
        names |= {
            call.get("id"): call["function"]["name"] for call in message.get("tool_calls", ())
        }
        name = names.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        named.append({"name": name, **message} if name else message)
    return named


def _with_tools(traits: Traits, messages: list[_Entry], variables: _Entry) -> list[_Entry]:
    if not variables.get("tools") or traits.lists_tools:
        return messages
    functions = [tool["function"] for tool in variables.pop("tools")]
    has_system = messages[0]["role"] == "system"
    system = messages[0] if has_system else {"role": "system", "content": ""}
    if traits.lists_system_tools:
        system = {**system, "tools": to_json(functions)}
    else:
        example = traits.form.write([Call("tool_name", {"argument": "value"})])
        prompt = _TOOLS_PROMPT.format(tools="\n".join(map(to_json, functions)), example=example)
        system = {**system, "content": f"{system['content']}\n\n{prompt}".lstrip("\n")}
    return [system, *(messages[1:] if has_system else messages)]
