"""LFM2's form: a list of Python calls, NAME(key=value).

Templates print some values as Python does and others as JSON, so both are read.
"""

import re
import sys
from dataclasses import dataclass

from draftline.conversation.calls.form import Call, Calls, Form
from draftline.conversation.calls.literals import LiteralReader, to_json
from draftline.conversation.calls.schema.case import Case, Schemas
from draftline.conversation.calls.schema.formats import FORMATS
from draftline.conversation.calls.schema.patterns import ESCAPED_CHARACTER, escaped_match
from draftline.conversation.calls.schema.tool_schema import ToolSchema
from draftline.conversation.calls.values import Key, LiteralValues, length
from draftline.conversation.rules import COMMA, Rules, literal
from draftline.conversation.source import Emit, Reading, Source

_QUOTES = "\"'"
_ESCAPED = dict(zip("ntrbf\\'\"/", "\n\t\r\b\f\\'\"/", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = "[0-9a-fA-F]"
_ONE_ESCAPE = rf"""\\([ntrbf\\'"\/]|x{_HEX}{{2}}|u([0-9a-cA-Ce-fE-F]{_HEX}|[dD][0-7]){_HEX}{{2}})"""
"""Those that stand for exactly one character."""
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in _QUOTES}
_HIGH_SURROGATES = range(0xD800, 0xDC00)
_WORD = r"[^\s=,()\[\]{}'\x22]+"
_KEYWORD = f"/{_WORD}( {_WORD})*/"


@dataclass(frozen=True)
class PythonCalls(Form):
    def _write_call(self, call: Call) -> str:
        texts = {
            k: to_json(v) if isinstance(v, str) else repr(v) for k, v in call.arguments.items()
        }
        return f"{call.name}({', '.join(f'{key}={text}' for key, text in texts.items())})"

    def _call_rule(self, rules: Rules, schema: ToolSchema) -> str:
        values = PythonValues(rules, schema)
        arguments = values.bare_arguments(values.keyword, COMMA, 'SPACE? ")"')
        return f"{literal(f'{schema.name}(')} SPACE? {arguments}"

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        reader = PythonReader(source, calls.add_arguments)
        calls.begin_call((yield from source.until("(")).strip())
        yield from reader.pass_items("{}", ")", lambda: reader.pass_member("="))


class PythonReader(LiteralReader):
    def string_comes(self) -> Reading[bool]:
        return (yield from self.source.peek()) in _QUOTES

    def pass_text(self, emit: Emit) -> Reading[None]:
        source = self.source
        quote = source.take(1)
        while True:
            yield from source.pass_run(_UNESCAPED[quote], emit)
            if (yield from source.peek()) == quote:
                source.take(1)
                return
            text = yield from self._escape()
            # JSON writes some characters as a pair of escapes.
            while ord(text[-1]) in _HIGH_SURROGATES and (yield from source.comes("\\u")):
                text += yield from self._escape()
            emit(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

    def _escape(self) -> Reading[str]:
        """One that means nothing stays as it is, as in Python."""
        source, digits = self.source, ""
        source.take(1)
        if (code := (yield from source.character())) not in _HEX_DIGITS:
            return _ESCAPED.get(code, f"\\{code}")
        while len(digits) < _HEX_DIGITS[code] and re.match(_HEX, (yield from source.peek())):
            digits += source.take(1)
        is_whole = len(digits) == _HEX_DIGITS[code] and int(digits, 16) <= sys.maxunicode
        return chr(int(digits, 16)) if is_whole else f"\\{code}{digits}"


class PythonValues(LiteralValues):
    def string(self, case: Case) -> str | None:
        if self.searches(case):
            return self.any_of([super().string(case), self._in_single_quotes(case)])
        escape = r"\\(?s:.)" if case.counts == (0, None) else _ONE_ESCAPE
        return self._escaped(escape, length(case))

    def spellings(self, text: str) -> list[str]:
        raw = [quote + text + quote for quote in _QUOTES if _UNESCAPED[quote].fullmatch(text)]
        return [*dict.fromkeys([to_json(text), repr(text), *raw])]

    def quoted(self, text: str | None) -> str:
        return self.terminal(" | ".join(self._between(quote, text) for quote in _QUOTES))

    def any_key(self, *, has_rivals: bool) -> str:
        return self.quoted(None) if has_rivals else self._escaped(r"\\(?s:.)", "*")

    def keyword(self, key: Key, schemas: Schemas) -> str | None:
        written = self.key(key, self._keyword_spellings, lambda text: text, _KEYWORD)
        value = self.value(schemas)
        return written and value and f"{written} {self.sign('=')} {value}"

    def _keyword_spellings(self, name: str) -> list[str]:
        reads_back = name == name.strip() and "=" not in name and name[:1] not in ",)'\""
        return [name] if reads_back else self.spellings(name)

    def _in_single_quotes(self, case: Case) -> str:
        """For a string with a format or a pattern."""
        searches = [f"^(?:{FORMATS[v]})$" if k == "format" else v for k, v in self.searches(case)]
        if not all(limits := [*map(escaped_match, searches)]):
            return self._between("'", self.text(case))
        text = self.all_of([f"/{ESCAPED_CHARACTER}{length(case)}/", *limits])
        return self.terminal(f"/'/ {text} /'/")

    def _between(self, quote: str, text: str | None) -> str:
        plain = self.all_of([text, f"/{_UNESCAPED[quote].pattern}/"])
        return self.terminal(f"/{quote}/ {plain} /{quote}/")

    def _escaped(self, escape: str, count: str) -> str:
        return self.terminal(" | ".join(rf"/{q}([^{q}\\]|{escape}){count}{q}/" for q in _QUOTES))
