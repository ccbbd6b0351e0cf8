"""An answer's text, for parsers that are written as if they had all of it.

A parser is a generator, which yields when it needs more. So it doesn't matter where tokens end.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from draftline.text.stops import partial_start

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Emit = Callable[[str], None]
SPACES = " \t\r\n"
_PLAIN_JSON = re.compile(r'[^"\\{}\[\]]*')


class MalformedError(Exception):
    pass


class Source:
    def __init__(self) -> None:
        # An offset, so that taking a character doesn't copy all that follows it.
        self._text, self._at = "", 0
        self._taken: list[str] = []

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @unread.setter
    def unread(self, text: str) -> None:
        self._text, self._at = text, 0

    def commit(self) -> None:
        """What was taken so far has been passed on."""
        self._taken.clear()

    def rewind(self) -> None:
        """To the last `commit`."""
        self.unread = "".join(self._taken) + self.unread
        self.commit()

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._taken.append(text)
        return text

    def peek(self, ahead: int = 0) -> Reading[str]:
        while self._at + ahead >= len(self._text):
            yield
        return self._text[self._at + ahead]

    def character(self) -> Reading[str]:
        yield from self.peek()
        return self.take(1)

    def skip_spaces(self) -> Reading[None]:
        while (yield from self.peek()) in SPACES:
            self.take(1)

    def comes(self, text: str) -> Reading[bool]:
        """Whether `text` is next. It takes nothing."""
        while (ahead := self._text[self._at : self._at + len(text)]) != text:
            if not text.startswith(ahead):
                return False
            yield
        return True

    def accept(self, text: str) -> Reading[bool]:
        """Takes any spaces, and then `text` if it comes next."""
        if text:
            yield from self.skip_spaces()
        if found := (yield from self.comes(text)):
            self.take(len(text))
        return found

    def expect(self, text: str) -> Reading[None]:
        if not (yield from self.accept(text)):
            raise MalformedError

    def pass_run(self, characters: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Gives `emit` the longest run of `characters`, a repeated class, as it comes."""
        while True:
            if (run := characters.match(self._text, self._at)) and run[0]:
                emit(self.take(len(run[0])))
            if self._at < len(self._text):
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_run(characters, pieces.append)
        return "".join(pieces)

    def word(self, ends: str) -> Reading[str]:
        """Up to one of the characters in `ends`, without the spaces around it."""
        return (yield from self.run(re.compile(f"[^{re.escape(ends)}]*"))).strip(SPACES)

    def pass_until(self, mark: str, emit: Emit) -> Reading[None]:
        """Gives `emit` the text before `mark` as it comes, and takes the mark."""
        while (end := self._text.find(mark, self._at)) < 0:
            emit(self.take(partial_start(self.unread, mark)))
            yield
        emit(self.take(end - self._at))
        self.take(len(mark))

    def until(self, mark: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_until(mark, pieces.append)
        return "".join(pieces)

    def pass_json(self, emit: Emit) -> Reading[None]:
        """An object, an array or a string, as it is written."""
        yield from self.skip_spaces()
        if (yield from self.peek()) not in '{["':
            raise MalformedError
        depth, in_string = 0, False
        while True:
            emit(character := (yield from self.character()))
            if character == "\\":
                emit((yield from self.character()))
            elif character == '"':
                in_string = not in_string
            elif not in_string:
                depth += (character in "{[") - (character in "}]")
            if not (depth or in_string):
                return
            yield from self.pass_run(_PLAIN_JSON, emit)

    def json_text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_json(pieces.append)
        return "".join(pieces)

    def items(self, closing: str, read_item: Callable[[], Reading[None]]) -> Reading[None]:
        """With commas between them."""
        while not (yield from self.accept(closing)):
            yield from read_item()
            yield from self.accept(",")
