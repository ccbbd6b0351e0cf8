"""What every form of call has: a way to write one, a grammar for it, and a way to read it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from draftline.conversation.calls.schema.tool_schema import ToolSchema, tool_schemas
from draftline.conversation.rules import COMMA, Rules, either, literal
from draftline.conversation.source import Reading, Source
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
        call = rules.add(self._any_call(rules, functions))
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

    def _any_call(self, rules: Rules, functions: Sequence[Function]) -> str:
        return either([self._call_rule(rules, schema) for schema in tool_schemas(functions)])

    @abstractmethod
    def _write_call(self, call: Call) -> str: ...

    @abstractmethod
    def _call_rule(self, rules: Rules, schema: ToolSchema) -> str: ...

    @abstractmethod
    def _read_call(self, source: Source, calls: Calls) -> Reading[None]: ...
