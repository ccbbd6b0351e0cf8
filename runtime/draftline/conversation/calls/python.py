"""LFM2's form: a list of Python calls, NAME(key=value)."""

import re
from dataclasses import dataclass
from typing import Any

from draftline.conversation.calls.form import (
    Call,
    Calls,
    Form,
    read_arguments,
    read_nested,
    to_json,
)
from draftline.conversation.rules import COMMA, LiteralValues, Rules, Schema, either, literal
from draftline.conversation.source import MalformedError, Reading, Source
from draftline.conversation.tools import Function

_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip("ntrbf\\'\"/", "\n\t\r\b\f\\'\"/", strict=True))


@dataclass(frozen=True)
class PythonCalls(Form):
    """Its templates print some values as Python does and others as JSON, so both are read."""

    def _write_call(self, call: Call) -> str:
        texts = {
            k: to_json(v) if isinstance(v, str) else repr(v) for k, v in call.arguments.items()
        }
        return f"{call.name}({', '.join(f'{key}={text}' for key, text in texts.items())})"

    def _call_rule(self, rules: Rules, function: Function) -> str:
        values = _Values(rules, function)
        arguments = values.members(values.root, values.keyword, COMMA)
        if not values.has_fixed_keys(values.root):
            values.pass_over("additionalProperties")
            one = rules.add(rf'/[A-Za-z_][\w-]{{0,127}}/ SPACE? "=" SPACE? {values.anything()}')
            arguments = f"({one} ({COMMA} {one})*)?"
        return f'{literal(f"{function.name}(")} SPACE? {arguments} SPACE? ")"'

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        def read_key() -> Reading[str]:
            if (key := (yield from _read_string(source))) is None:
                raise MalformedError
            return key

        def read_pair() -> Reading[tuple[str, Any]]:
            key = (yield from source.until("=")).strip()
            return key, (yield from read_nested(source, read_key, lambda: _read_string(source)))

        calls.begin_call((yield from source.until("(")).strip())
        yield from read_arguments(source, calls, ")", read_pair)


def _read_string(source: Source) -> Reading[str | None]:
    yield from source.skip_spaces()
    if (quote := source.unread[0]) not in "'\"":
        return None
    source.take(1)
    written = []
    while (character := (yield from source.character())) != quote:
        written.append(character + ((yield from source.character()) if character == "\\" else ""))
    text = _ESCAPE.sub(_unescape, "".join(written))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins JSON's pairs


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])


class _Values(LiteralValues):
    constants = {  # noqa: RUF012
        True: '("True" | "true")',
        False: '("False" | "false")',
        None: '("None" | "null")',
    }

    def string(self) -> str:
        return self.rules.add(r"""/"([^"\\]|\\(?s:.))*"/ | /'([^'\\]|\\(?s:.))*'/""")

    def spellings(self, value: object) -> list[str]:
        return list(dict.fromkeys([to_json(value), repr(value)]))

    def member(self, key: str, schema: Schema) -> str:
        keys = either([*map(literal, self.spellings(key))])
        return f'{keys} SPACE? ":" SPACE? {self.value(schema)}'

    def keyword(self, key: str, schema: Schema) -> str:
        return f'{literal(key)} SPACE? "=" SPACE? {self.value(schema)}'
