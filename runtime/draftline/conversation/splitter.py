"""Splits an answer into text and tool calls, as it streams."""

import secrets
from collections.abc import Mapping

from draftline.conversation.answer_shape import AnswerShape
from draftline.conversation.source import MalformedError, Reading, Source
from draftline.conversation.tools import Function
from draftline.engine.results import Parts


class Splitter:
    def __init__(self, shape: AnswerShape) -> None:
        self.functions: Mapping[str, Function] = shape.tools.callable if shape.tools else {}
        self.ended_on_call = False
        self._shape = shape
        self._source = Source()
        self._parts = Parts()
        self._calls = 0
        self._add_rest = self._add_text
        """What becomes of text that is still held back at the end."""
        self._reading = self._read()

    def push(self, text: str, *, is_last: bool = False) -> Parts:
        self._source.unread += text
        next(self._reading)
        if is_last:
            self._source.rewind()
            self._add_rest(self._source.unread)
        parts, self._parts = self._parts, Parts()
        return parts

    def begin_call(self, name: str) -> None:
        if not isinstance(name, str) or name not in self.functions:
            raise MalformedError
        call = {"index": self._calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        self._parts.tool_calls.append({**call, "function": {"name": name, "arguments": ""}})
        self._calls += 1
        self.ended_on_call, self._add_rest = False, self._drop

    def add_arguments(self, text: str) -> None:
        if not (calls := self._parts.tool_calls):
            calls.append({"index": self._calls - 1, "function": {"arguments": ""}})
        calls[-1]["function"]["arguments"] += text

    def _read(self) -> Reading[None]:
        source = self._source
        if self._shape.tools:
            yield from self._read_calls()
        self._add_rest = self._add_text
        while True:
            self._add_text(source.take(len(source.unread)))
            yield

    def _read_calls(self) -> Reading[None]:
        """Returns where the rest is text."""
        form, source = self._shape.form, self._source
        try:
            if form.opening and self._shape.schema is None:
                yield from source.pass_until(form.opening, self._add_text)
            else:
                yield from source.expect(form.opening)
            while True:
                yield from form.read(source, self)
                source.commit()
                self.ended_on_call = True
                yield from source.skip_spaces()
                yield from source.expect(form.opening)
        except (MalformedError, RecursionError):
            source.rewind()

    def _add_text(self, text: str) -> None:
        self._parts.text += text
        self._source.commit()

    def _drop(self, text: str) -> None:
        """A part of a call whose start was passed on."""
