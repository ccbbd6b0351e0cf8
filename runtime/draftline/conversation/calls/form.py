"""What every form of call has: a way to write one, a grammar for it, and a way to read it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from draftline.conversation.rules import COMMA, Rules, either, literal
from draftline.conversation.source import MalformedError, Reading, Source
from draftline.conversation.tools import Function


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


class Calls(Protocol):
    """Takes what a form reads."""

    functions: Mapping[str, Function]

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """The next of their JSON."""


@dataclass(frozen=True)
class Form(ABC):
    opening: str
    closing: str = ""
    hint: str = ""
    """Text by which a template shows that its model uses this form, though it writes no calls."""
    in_list: bool = False
    """Whether all the calls are in one pair of brackets, or each has its own opening."""
    needs_short_ids: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        """What a tokenizer may have special tokens for."""
        return self.opening, self.closing

    def write(self, calls: Sequence[Call]) -> str:
        texts = [self._write_call(call) for call in calls]
        groups = [f"[{', '.join(texts)}]"] if self.in_list else texts
        return "\n".join(self.opening + group + self.closing for group in groups)

    def rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        """For all that follows the first opening."""
        call = rules.add(either([self._call_rule(rules, function) for function in functions]))
        if self.in_list:
            call = f'"[" SPACE? {call}' + f" ({COMMA} {call})*" * parallel + ' SPACE? "]"'
        group = rules.add(
            f"SPACE? {call}" + f" SPACE? {literal(self.closing)}" * bool(self.closing)
        )
        repeats = parallel and not self.in_list
        return group + f" (SPACE? {literal(self.opening)} {group})*" * repeats

    def read(self, source: Source, calls: Calls) -> Reading[None]:
        """From after an opening to after its closing."""
        if self.in_list:
            yield from source.expect("[")
            yield from source.items("]", lambda: self._read_call(source, calls))
        else:
            yield from self._read_call(source, calls)
        yield from source.expect(self.closing)

    @abstractmethod
    def _write_call(self, call: Call) -> str: ...

    @abstractmethod
    def _call_rule(self, rules: Rules, function: Function) -> str: ...

    @abstractmethod
    def _read_call(self, source: Source, calls: Calls) -> Reading[None]: ...


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str) -> Any:
    """Templates print a Python value as Python does."""
    constants = {"True": True, "False": False, "None": None}
    try:
        return constants[text] if text in constants else json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedError from None


def read_arguments(
    source: Source, calls: Calls, closing: str, read_pair: Callable[[], Reading[tuple[str, Any]]]
) -> Reading[None]:
    """Passes each on as JSON, once it is whole."""
    before = ""

    def pass_on() -> Reading[None]:
        nonlocal before
        key, value = yield from read_pair()
        calls.add_arguments(f"{before}{to_json(key)}: {to_json(value)}")
        before = ", "

    calls.add_arguments("{")
    yield from source.items(closing, pass_on)
    calls.add_arguments("}")


def read_nested(
    source: Source,
    read_key: Callable[[], Reading[str]],
    read_string: Callable[[], Reading[str | None]],
) -> Reading[Any]:
    """A value that is JSON but for its keys and strings. `read_string` gives None for any other."""
    items: list[Any] = []

    def read_item() -> Reading[None]:
        items.append((yield from read_nested(source, read_key, read_string)))

    def read_member() -> Reading[None]:
        key = yield from read_key()
        yield from source.expect(":")
        items.append((key, (yield from read_nested(source, read_key, read_string))))

    if (text := (yield from read_string())) is not None:
        return text
    if (yield from source.accept("[")):
        yield from source.items("]", read_item)
        return items
    if (yield from source.accept("{")):
        yield from source.items("}", read_member)
        return dict(items)
    return from_json((yield from source.word(",)]}")))
