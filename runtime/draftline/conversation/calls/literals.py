"""Turns values that are JSON but for their strings, keys and constants into JSON, as they come."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from draftline.conversation.source import Emit, MalformedError, Reading, Source

CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
INTEGER = "-?(0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_SCALAR_CHARACTERS = re.compile("[-+.0-9a-zA-Z]*")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def pass_string(emit: Emit, pass_text: Callable[[Emit], Reading[None]]) -> Reading[None]:
    emit('"')
    yield from pass_text(lambda text: emit(to_json(text)[1:-1]) if text else None)
    emit('"')


class LiteralReader(ABC):
    def __init__(self, source: Source, emit: Emit) -> None:
        self.source = source
        self.emit = emit

    @abstractmethod
    def string_comes(self) -> Reading[bool]: ...

    @abstractmethod
    def pass_text(self, emit: Emit) -> Reading[None]:
        """Of the string that comes next."""

    def pass_value(self) -> Reading[None]:
        source = self.source
        yield from source.skip_spaces()
        if (yield from self.string_comes()):
            yield from pass_string(self.emit, self.pass_text)
        elif (yield from source.accept("[")):
            yield from self.pass_items("[]", "]", self.pass_value)
        elif (yield from source.accept("{")):
            yield from self.pass_items("{}", "}", self.pass_member)
        elif (word := (yield from source.run(_SCALAR_CHARACTERS))) in CONSTANTS:
            self.emit(to_json(CONSTANTS[word]))
        elif re.fullmatch(NUMBER, word):
            self.emit(word)  # as written, since a float can't hold every number
        else:
            raise MalformedError

    def pass_member(self, sign: str = ":") -> Reading[None]:
        if (yield from self.string_comes()):
            yield from pass_string(self.emit, self.pass_text)
        else:
            self.emit(to_json((yield from self.source.word(sign))))
        yield from self.source.expect(sign)
        self.emit(": ")
        yield from self.pass_value()

    def pass_items(
        self, brackets: str, closing: str, pass_item: Callable[[], Reading[None]]
    ) -> Reading[None]:
        """Up to the form's `closing`, and between JSON's `brackets`."""
        before = ""

        def pass_next() -> Reading[None]:
            nonlocal before
            self.emit(before)
            before = ", "
            yield from pass_item()

        self.emit(brackets[0])
        yield from self.source.items(closing, pass_next)
        self.emit(brackets[1])
