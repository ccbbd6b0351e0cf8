"""The forms whose arguments are a JSON object. They stream as the model writes them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftline.conversation.calls.form import Call, Calls, Form
from draftline.conversation.calls.literals import to_json
from draftline.conversation.calls.schema.tool_schema import ToolSchema
from draftline.conversation.calls.values import JsonValues
from draftline.conversation.rules import COMMA, SPACE, Rules, either, literal, pattern
from draftline.conversation.source import MalformedError, Reading, Source
from draftline.conversation.tools import Function

_ARGUMENT_KEYS = ("arguments", "parameters")
_ID = "/[A-Za-z0-9_-]{1,64}/"


@dataclass(frozen=True)
class JsonCalls(Form):
    """{"name": NAME, "arguments": ARGUMENTS}, in either order. Mistral adds an id."""

    def _write_call(self, call: Call) -> str:
        text = to_json(call._asdict())
        return text if self.in_list else f"\n{text}\n"

    def _call_rule(self, rules: Rules, schema: ToolSchema) -> str:
        def member(keys: Sequence[str], value: str) -> str:
            return f'{either([literal(literal(key)) for key in keys])} SPACE? ":" SPACE? {value}'

        name = member(["name"], literal(literal(schema.name)))
        arguments = rules.add(member(_ARGUMENT_KEYS, JsonValues(rules, schema).arguments()))
        both = either([f"{name} {COMMA} {arguments}", f"{arguments} {COMMA} {name}"])
        quoted_id = member(["id"], f'/"{_ID[1:-1]}"/')
        return (
            f'"{{" SPACE? {both}'
            + f" ({COMMA} {quoted_id})?" * self.needs_short_ids
            + ' SPACE? "}"'
        )

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        early: list[str] = []
        has_begun = False

        def begin(name: str) -> None:
            nonlocal has_begun
            if not has_begun:
                calls.begin_call(name)
                calls.add_arguments("".join(early))
            has_begun = True

        def read_member() -> Reading[None]:
            key = yield from _read_json(source)
            yield from source.expect(":")
            if key in _ARGUMENT_KEYS:
                if len(calls.functions) == 1:  # they needn't wait for a name that comes after them
                    begin(*calls.functions)
                yield from source.pass_json(calls.add_arguments if has_begun else early.append)
                return
            value = yield from _read_json(source)
            if key == "name":
                begin(value)

        yield from source.expect("{")
        yield from source.items("}", read_member)


@dataclass(frozen=True)
class NamedJsonCalls(Form):
    """NAME[ARGS]ARGUMENTS, and in some templates [CALL_ID]ID between."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, "[CALL_ID]", "[ARGS]"

    def _write_call(self, call: Call) -> str:
        return f"{call.name}[ARGS]{to_json(call.arguments)}"

    def _call_rule(self, rules: Rules, schema: ToolSchema) -> str:
        arguments = JsonValues(rules, schema).arguments()
        return f'{literal(schema.name)} ("[CALL_ID]" {_ID})? "[ARGS]" SPACE? {arguments}'

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        calls.begin_call((yield from source.word("[")))
        yield from source.until("[ARGS]")
        yield from source.pass_json(calls.add_arguments)


@dataclass(frozen=True)
class BareJsonCalls(Form):
    """Llama 3's: the whole answer is one call. It is known for one only once it has named a tool
    and begun its arguments, so that any other JSON stays an answer."""

    @property
    def markers(self) -> tuple[str, ...]:
        return ()

    def start_pattern(self, names: Sequence[str]) -> str:
        """Up to the arguments."""
        name, key = "|".join(map(pattern, names)), "|".join(_ARGUMENT_KEYS)
        start = rf' \{{ ("type" : "function" , )?"name" : "({name})" , "({key})" :'
        return start.replace(" ", f"({SPACE})?")

    def rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        return self._any_call(rules, functions)

    def _write_call(self, call: Call) -> str:
        return to_json({"name": call.name, "parameters": call.arguments})

    def _call_rule(self, rules: Rules, schema: ToolSchema) -> str:
        start = rules.add(f"/{self.start_pattern([schema.name])}/", lazy=True)
        return f'{start} SPACE? {JsonValues(rules, schema).arguments()} SPACE? "}}"'

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        yield from source.expect("{")
        if (yield from source.accept('"type"')):
            for text in (":", '"function"', ","):
                yield from source.expect(text)
        for text in ('"name"', ":", '"'):
            yield from source.expect(text)
        name = yield from source.until('"')
        if name not in calls.functions:
            raise MalformedError
        yield from source.expect(",")
        if not (yield from source.accept('"arguments"')):
            yield from source.expect('"parameters"')
        yield from source.expect(":")
        calls.begin_call(name)
        yield from source.pass_json(calls.add_arguments)
        yield from source.expect("}")


def _read_json(source: Source) -> Reading[Any]:
    text = yield from source.json_text()
    try:
        return json.loads(text)
    except ValueError:
        raise MalformedError from None
