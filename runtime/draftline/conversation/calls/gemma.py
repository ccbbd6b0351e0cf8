"""Gemma's form: call:NAME{key:value}, with bare keys and a marker for a quotation mark."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from draftline.conversation.calls.form import Call, Calls, Form
from draftline.conversation.calls.literals import LiteralReader, to_json
from draftline.conversation.calls.schema.case import Case, Schemas
from draftline.conversation.calls.schema.tool_schema import ToolSchema
from draftline.conversation.calls.values import Key, LiteralValues
from draftline.conversation.rules import Rules, literal, pattern
from draftline.conversation.source import Emit, Reading, Source

_KEY_CHARACTER = r"[^ \t\r\n:,{}\[\]<]"
_BARE_KEY = f"{_KEY_CHARACTER}+( {_KEY_CHARACTER}+)*"


@dataclass(frozen=True)
class GemmaCalls(Form):
    quote: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.quote

    def _write_call(self, call: Call) -> str:
        return f"call:{call.name}{_write(call.arguments, self.quote)}"

    def _call_rule(self, rules: Rules, schema: ToolSchema) -> str:
        return f"{literal(f'call:{schema.name}')} {_Values(rules, schema, self.quote).arguments()}"

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        reader = _Reader(source, calls.add_arguments, self.quote)
        yield from source.expect("call:")
        calls.begin_call((yield from source.until("{")))
        yield from reader.pass_items("{}", "}", reader.pass_member)


def _write(value: object, quote: str) -> str:
    if isinstance(value, Mapping):
        keys = (k if re.fullmatch(_BARE_KEY, str(k)) else _write(k, quote) for k in value)
        members = (f"{k}:{_write(v, quote)}" for k, v in zip(keys, value.values(), strict=True))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(_write(item, quote) for item in value)}]"
    return quote + value + quote if isinstance(value, str) else to_json(value)


class _Reader(LiteralReader):
    def __init__(self, source: Source, emit: Emit, quote: str) -> None:
        super().__init__(source, emit)
        self._quote = quote

    def string_comes(self) -> Reading[bool]:
        return (yield from self.source.comes(self._quote))

    def pass_text(self, emit: Emit) -> Reading[None]:
        self.source.take(len(self._quote))
        yield from self.source.pass_until(self._quote, emit)


class _Values(LiteralValues):
    def __init__(self, rules: Rules, schema: ToolSchema, quote: str) -> None:
        super().__init__(rules, schema)
        self._quote = quote

    def string(self, case: Case) -> str:
        if self.searches(case):
            return self.quoted(self.text(case))
        rest = self.counted_up_to(case, pattern(self._quote))
        return self.rules.add(f"{literal(self._quote)} {rest}", lazy=True)

    def spellings(self, text: str) -> list[str]:
        return [] if self._quote in text else [_write(text, self._quote)]

    def quoted(self, text: str | None) -> str:
        quote = literal(self._quote)
        return self.terminal(f"{quote} {self.all_of([text, self.without(self._quote)])} {quote}")

    def member(self, key: Key, schemas: Schemas) -> str | None:
        written = self.key(key, self._key_spellings, self._key_matching, self._key_matching(None))
        value = self.value(schemas)
        return written and value and f"{written} {self.sign(':')} {value}"

    def _key_spellings(self, name: str) -> list[str]:
        reads_back = name == name.strip() and ":" not in name and name[:1] not in ",}<"
        return self.spellings(name) + [name] * reads_back

    def _key_matching(self, text: str | None) -> str:
        return self.terminal(f"{self.quoted(text)} | {self.all_of([text, f'/{_BARE_KEY}/'])}")
