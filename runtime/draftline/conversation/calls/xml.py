"""Qwen3.5's and Qwen3-Coder's form: <function=NAME>, and a <parameter=KEY> for each argument.

A string is written bare, so only its schema tells "7" from 7. Where a string and something else
would both do, it is the something else.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from draftline.conversation.calls.form import Call, Calls, Form
from draftline.conversation.calls.literals import CONSTANTS, INTEGER, NUMBER, pass_string, to_json
from draftline.conversation.calls.python import PythonReader, PythonValues
from draftline.conversation.calls.schema.case import Case, Schemas
from draftline.conversation.calls.schema.tool_schema import ANYTHING, Budget, ToolSchema
from draftline.conversation.calls.values import Key, not_starting
from draftline.conversation.rules import ANY_TEXT, Rules, literal, pattern
from draftline.conversation.source import SPACES, Emit, Reading, Source

_END = "</parameter>"
_CLOSING = rf"\n?{pattern(_END)}"
_NUMBERS = {"integer": INTEGER, "number": NUMBER}
_NUMBER_CHARACTERS = re.compile("[-+.eE0-9]*")
_FIRST_CHARACTERS = {
    **dict.fromkeys(_NUMBERS, "-0123456789"),
    **{"string": "\"'", "boolean": "tfTF", "null": "nN", "array": "[", "object": "{"},
}


@dataclass(frozen=True)
class XmlCalls(Form):
    def _write_call(self, call: Call) -> str:
        texts = {k: v if isinstance(v, str) else to_json(v) for k, v in call.arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{text}\n{_END}\n" for key, text in texts.items())
        return f"\n<function={call.name}>\n{parameters}</function>\n"

    def _call_rule(self, rules: Rules, schema: ToolSchema) -> str:
        values = _Values(rules, schema)
        parameters = values.bare_arguments(values.parameter, "", '"</function>"')
        return f"{literal(f'<function={schema.name}>')} SPACE? {parameters}"

    def _read_call(self, source: Source, calls: Calls) -> Reading[None]:
        yield from source.expect("<function=")
        calls.begin_call(name := (yield from source.until(">")))
        parameters = _Parameters(ToolSchema(calls.functions[name], Budget()))
        reader = _Reader(source, calls.add_arguments)
        yield from reader.pass_items("{}", "</function>", lambda: reader.pass_parameter(parameters))


class _Meanings:
    """What a parameter's text may stand for. The grammar and the reader both go by it."""

    def __init__(self, schema: ToolSchema, branches: list[list[Case]]) -> None:
        self._schema = schema
        self.cases = [case for cases in branches for case in cases]
        self.kinds = {case.kind for case in self.cases}
        self.is_free = all(cases is ANYTHING for cases in branches)
        self.is_shared = any(cases != branches[0] for cases in branches)
        """Whether the key's schema depends on the rest of the call."""

    @cached_property
    def container_starts(self) -> list[str]:
        """The first two characters of an array or an object, which no string may then have."""
        starts = {f"{{{second}" for second in f"{SPACES}\"'}}"} if "object" in self.kinds else set()
        for array in (case for case in self.cases if case.kind == "array"):
            items = "".join(_FIRST_CHARACTERS[c.kind] for c in self._schema.cases(array.item(0)))
            starts |= {f"[{second}" for second in f"{SPACES}]{items}"}
        return sorted(starts)

    def admits(self, value: object) -> bool:
        return any(case.admits(value) for case in self.cases)


class _Parameters:
    """The reader knows only a key, and not which of the schema's branches the call will fit."""

    def __init__(self, schema: ToolSchema) -> None:
        self._schema = schema
        self._branches = [case for case in schema.cases((schema.root,)) if case.kind == "object"]
        self._naming: dict[str | None, list[Case]] = {}
        self._meanings: dict[str | None, _Meanings] = {}
        for branch in self._branches:
            for key in branch.keys:
                self._naming.setdefault(key, []).append(branch)
        self.names = [key for key in self._naming if key is not None]

    def meanings(self, key: str | None) -> _Meanings:
        key = key if key in self._naming else None
        if key not in self._meanings:
            branches = self._naming.get(key, self._branches)
            found = [self._schema.cases(s) for each in branches for _, s in each.values_of(key)]
            self._schema.budget.spend(sum(map(len, found)))
            self._meanings[key] = _Meanings(self._schema, found)
        return self._meanings[key]


class _Values(PythonValues):
    """Templates print arrays and objects as JSON, or as Python does."""

    def __init__(self, rules: Rules, schema: ToolSchema) -> None:
        super().__init__(rules, schema)
        self._parameters = _Parameters(schema)

    def parameter(self, key: Key, schemas: Schemas) -> str | None:
        def spellings(name: str) -> list[str]:
            return [] if ">" in name else [f"<parameter={name}>"]

        key = key._replace(taken=self._parameters.names) if key.name is None else key
        free = r"/<parameter=[^<>\n]{1,128}>/"
        tag = self.key(key, spellings, lambda text: f'("<parameter=" {text} ">")', free)
        body = self._body(schemas, self._parameters.meanings(key.name))
        return tag and body and f"{tag} {body} SPACE?"

    def _body(self, schemas: Schemas, meanings: _Meanings) -> str | None:
        """From after the opening tag to after the closing one."""
        if "string" not in meanings.kinds:
            value = self.value(schemas)
            return value and f'SPACE? {value} SPACE? "{_END}"'
        if meanings.is_free:
            return self.rules.add(f"/{ANY_TEXT}{_CLOSING}/", lazy=True)
        cases = self.schema.cases(schemas)
        strings = [self._string(case, meanings) for case in cases if case.kind == "string"]
        others = [self._beside_strings(case) for case in cases if case.kind != "string"]
        # The reader drops one newline after the opening tag.
        at_once = [self.all_of([string, not_starting(r'"\n"')]) for string in strings]
        usual, unusual = (
            self.any_of([*(self.rules.add(string, lazy=True) for string in each), *others])
            for each in (strings, at_once)
        )
        return usual and self.any_of([rf'"\n" {usual}', unusual])

    def _string(self, case: Case, meanings: _Meanings) -> str:
        """With its closing tag. The reader drops one newline before that."""
        if case.choices is None and not self.searches(case):
            limits = [self.counted_up_to(case, _CLOSING)]
        else:
            text = self.all_of([self.text(case), self.without(_END)])
            limits = [self.terminal(rf'({text} "\n" | {text} & ~/{ANY_TEXT}\n/) "{_END}"')]
        if starts := meanings.container_starts:
            limits.append(not_starting(self.one_of(starts)))
        if meanings.is_shared:  # the reader could take it for what only another branch allows
            scalars = filter(None, (self._scalar(Case(kind)) for kind in sorted(meanings.kinds)))
            limits += [not_starting(f"{scalar} /{_CLOSING}/") for scalar in scalars]
        return self.all_of(limits)

    def _beside_strings(self, case: Case) -> str | None:
        """The lexer never goes back, so what can is one lexeme with its tag, as a string is."""
        if scalar := self._scalar(case):
            return self.terminal(f"{scalar} /{_CLOSING}/")
        value = self.case(case)
        return value and f"{value} /{_CLOSING}/"

    def _scalar(self, case: Case) -> str | None:
        if case.kind != "string" and (terminal := self.listed(case)):
            return terminal
        return f"/{_NUMBERS[case.kind]}/" if case.kind in _NUMBERS and not case.parts else None


class _Reader(PythonReader):
    def pass_parameter(self, parameters: _Parameters) -> Reading[None]:
        source = self.source
        yield from source.expect("<parameter=")
        key = yield from source.until(">")
        self.emit(f"{to_json(key)}: ")
        meanings = parameters.meanings(key)
        if (yield from source.comes("\n")):
            source.take(1)
        start = (yield from source.peek()) + (yield from source.peek(1))
        if "string" in meanings.kinds and start not in meanings.container_starts:
            yield from self._pass_bare(meanings)
        elif meanings.is_free:
            # Any text is allowed, so only its end shows whether it is JSON.
            text = (yield from source.until(_END)).removesuffix("\n")
            self.emit(_json_or_string(text))
        else:
            yield from self.pass_value()
            yield from source.expect(_END)

    def _pass_bare(self, meanings: _Meanings) -> Reading[None]:
        """A string, unless the whole of it spells another scalar that is allowed."""
        held = ""
        for word, value in CONSTANTS.items():
            if meanings.admits(value) and (yield from self._accept_to_end(word)):
                self.emit(to_json(value))
                return
        if meanings.kinds & _NUMBERS.keys():
            held = yield from self.source.run(_NUMBER_CHARACTERS)
            if _is_allowed_number(held, meanings) and (yield from self._accept_to_end("")):
                self.emit(held)
                return
        yield from pass_string(self.emit, lambda emit: self._pass_to_end(held, emit))

    def _accept_to_end(self, word: str) -> Reading[bool]:
        for text in (f"{word}\n{_END}", word + _END):
            if (yield from self.source.comes(text)):
                self.source.take(len(text))
                return True
        return False

    def _pass_to_end(self, held: str, emit: Emit) -> Reading[None]:
        def hold_last_newline(piece: str) -> None:
            nonlocal held
            text = held + piece
            held = "\n" * text.endswith("\n")
            emit(text.removesuffix("\n"))

        yield from self.source.pass_until(_END, hold_last_newline)


def _is_allowed_number(text: str, meanings: _Meanings) -> bool:
    with suppress(ValueError):
        return bool(re.fullmatch(NUMBER, text)) and meanings.admits(json.loads(text))
    return False


def _json_or_string(text: str) -> str:
    with suppress(ValueError, RecursionError):
        value: Any = json.loads(text)
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return to_json(text)
