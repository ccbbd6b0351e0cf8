"""Qwen3.5's and Qwen3-Coder's form: <function=NAME>, and a <parameter=KEY> for each argument."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftline.conversation.calls.form import Call, Calls, Form, from_json, read_arguments, to_json
from draftline.conversation.rules import (
    ANY_TEXT,
    JsonValues,
    Rules,
    Schema,
    either,
    literal,
    pattern,
)
from draftline.conversation.source import MalformedError, Reading, Source
from draftline.conversation.tools import Function
from draftline.sampling.schemas import ANNOTATIONS

_END = "</parameter>"
_KINDS = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number"}


@dataclass(frozen=True)
class XmlCalls(Form):
    """A string is written bare, so only its schema tells "7" from 7."""

    def _write_call(self, call: Call) -> str:
        texts = {k: v if isinstance(v, str) else to_json(v) for k, v in call.arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{text}\n{_END}\n" for key, text in texts.items())
        return f"\n<function={call.name}>\n{parameters}</function>\n"

    def _call_rule(self, rules: Rules, function: Function) -> str:
        values = JsonValues(rules, function)
        any_text = rules.add(f"/{ANY_TEXT}{pattern(_END)}/", lazy=True)

        def parameter(key: str, schema: Schema) -> str:
            schema = values.resolved(schema) if isinstance(schema, Mapping) else {}
            choices, kinds = schema.get("enum"), _kinds_of(schema, values.root)
            if choices and all(isinstance(choice, str) for choice in choices):
                value = f'"\\n"? {either([*map(literal, choices)])} "\\n"? "{_END}"'
            elif "string" in kinds:
                for keyword in sorted(schema.keys() - ANNOTATIONS - {"type", "anyOf"}):
                    values.pass_over(keyword)
                value = any_text
            else:
                forms = [values.value(schema), *['"True"', '"False"'] * ("boolean" in kinds)]
                value = f'SPACE? {either(forms)} SPACE? "{_END}"'
            return f"{literal(f'<parameter={key}>')} {value} SPACE?"

        parameters = values.members(values.root, parameter, "")
        if not values.has_fixed_keys(values.root):
            values.pass_over("additionalProperties")
            parameters = rf"(/<parameter=[^<>\n]{{1,128}}>/ {any_text} SPACE?)*"
        return f'{literal(f"<function={function.name}>")} SPACE? {parameters} "</function>"'

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        def read_pair() -> Reading[tuple[str, Any]]:
            yield from source.expect("<parameter=")
            key = yield from source.until(">")
            text = (yield from source.until(_END)).removeprefix("\n").removesuffix("\n")
            root = calls.functions[name].parameters
            return key, _typed(text, _kinds_of((root.get("properties") or {}).get(key), root))

        yield from source.expect("<function=")
        calls.begin_call(name := (yield from source.until(">")))
        yield from read_arguments(source, calls, "</function>", read_pair)


def _typed(text: str, kinds: set[str]) -> Any:
    """Where a string and something else would both do, it is the something else."""
    with suppress(MalformedError):
        value = from_json(text.strip())
        kind = "null" if value is None else _KINDS.get(type(value))
        if "string" not in kinds or kind in kinds or (kind == "integer" and "number" in kinds):
            return value
    return text


def _kinds_of(schema: Any, root: Schema, depth: int = 8) -> set[str]:
    """The JSON types that it allows, or more."""
    everything = {"string", "null", *_KINDS.values()}
    if not (isinstance(schema, Mapping) and depth):
        return everything
    if kind := schema.get("type"):
        return {*map(str, kind)} if isinstance(kind, list) else {str(kind)}
    if isinstance(choices := schema.get("enum"), list):
        return {"null" if each is None else _KINDS.get(type(each), "string") for each in choices}
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if len(steps := str(schema.get("$ref")).split("/")) == 3:
        branches = [(root.get(steps[1]) or {}).get(steps[2])]
    return {k for each in branches or () for k in _kinds_of(each, root, depth - 1)} or everything
