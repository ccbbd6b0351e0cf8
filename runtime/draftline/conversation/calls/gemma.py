"""Gemma's form: call:NAME{key:value}, with bare keys and a marker for a quotation mark."""

from collections.abc import Mapping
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
from draftline.conversation.rules import (
    ANY_TEXT,
    LiteralValues,
    Rules,
    Schema,
    either,
    literal,
    pattern,
)
from draftline.conversation.source import Reading, Source
from draftline.conversation.tools import Function


@dataclass(frozen=True)
class GemmaCalls(Form):
    quote: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.quote

    def _write_call(self, call: Call) -> str:
        return f"call:{call.name}{_write(call.arguments, self.quote)}"

    def _call_rule(self, rules: Rules, function: Function) -> str:
        arguments = _Values(rules, function, self.quote).arguments()
        return f"{literal(f'call:{function.name}')} {arguments}"

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        def read_string() -> Reading[str | None]:
            if (yield from source.accept(self.quote)):
                return (yield from source.until(self.quote))
            return None

        def read_key() -> Reading[str]:
            return (yield from read_string()) or (yield from source.word(":"))

        def read_pair() -> Reading[tuple[str, Any]]:
            key = yield from read_key()
            yield from source.expect(":")
            return key, (yield from read_nested(source, read_key, read_string))

        yield from source.expect("call:")
        calls.begin_call((yield from source.until("{")))
        yield from read_arguments(source, calls, "}", read_pair)


def _write(value: object, quote: str) -> str:
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_write(item, quote)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(_write(item, quote) for item in value)}]"
    return quote + value + quote if isinstance(value, str) else to_json(value)


class _Values(LiteralValues):
    def __init__(self, rules: Rules, function: Function, quote: str) -> None:
        super().__init__(rules, function)
        self._quote = quote

    def string(self) -> str:
        quote = pattern(self._quote)
        return self.rules.add(f"/{quote}{ANY_TEXT}{quote}/", lazy=True)

    def spellings(self, value: object) -> list[str]:
        return [_write(value, self._quote)]

    def any_key(self) -> str:
        return either([self.string(), r"/[^\s:,{}\[\]<]{1,128}/"])

    def member(self, key: str, schema: Schema) -> str:
        keys = [_write(key, self._quote), *[key] * (bool(key) and ":" not in key)]
        return f'{either([*map(literal, keys)])} ":" SPACE? {self.value(schema)}'
