"""An answer's text, for parsers that are written as if they had all of it.

A parser is a generator, which yields when it needs more. So it doesn't matter where tokens end.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from draftline.text.stops import partial_start

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
SPACES = " \t\r\n"


class MalformedError(Exception):
    pass


class Source:
    def __init__(self) -> None:
        self.unread = ""
        self._taken: list[str] = []

    def commit(self) -> None:
        """What was taken so far has been passed on."""
        self._taken.clear()

    def rewind(self) -> None:
        """To the last `commit`."""
        self.unread = "".join(self._taken) + self.unread
        self.commit()

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        self._taken.append(text)
        return text

    def peek(self) -> Reading[str]:
        while not self.unread:
            yield
        return self.unread[0]

    def character(self) -> Reading[str]:
        yield from self.peek()
        return self.take(1)

    def skip_spaces(self) -> Reading[None]:
        while (yield from self.peek()) in SPACES:
            self.take(1)

    def accept(self, text: str) -> Reading[bool]:
        """Takes any spaces, and then `text` if it comes next."""
        if text:
            yield from self.skip_spaces()
        while len(self.unread) < len(text) and text.startswith(self.unread):
            yield
        if found := self.unread.startswith(text):
            self.take(len(text))
        return found

    def expect(self, text: str) -> Reading[None]:
        if not (yield from self.accept(text)):
            raise MalformedError

    def word(self, ends: str) -> Reading[str]:
        """Up to one of the characters in `ends`, without the spaces around it."""
        characters = []
        while (yield from self.peek()) not in ends:
            characters.append(self.take(1))
        return "".join(characters).strip(SPACES)

    def pass_until(self, mark: str, emit: Callable[[str], None]) -> Reading[None]:
        """Gives `emit` the text before `mark` as it comes, and takes the mark."""
        while (end := self.unread.find(mark)) < 0:
            emit(self.take(partial_start(self.unread, mark)))
            yield
        emit(self.take(end))
        self.take(len(mark))

    def until(self, mark: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_until(mark, pieces.append)
        return "".join(pieces)

    def pass_json(self, emit: Callable[[str], None]) -> Reading[None]:
        """An object, an array or a string, as it is written."""
        yield from self.skip_spaces()
        if self.unread[0] not in '{["':
            raise MalformedError
        depth, in_string, escaped = 0, False, False
        while True:
            emit(character := (yield from self.character()))
            if escaped:
                escaped = False
            elif in_string:
                escaped, in_string = character == "\\", character != '"'
            else:
                in_string = character == '"'
                depth += (character in "{[") - (character in "}]")
            if not (depth or in_string):
                return

    def json_text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.pass_json(pieces.append)
        return "".join(pieces)

    def items(self, closing: str, read_item: Callable[[], Reading[None]]) -> Reading[None]:
        """With commas between them."""
        while not (yield from self.accept(closing)):
            yield from read_item()
            yield from self.accept(",")
