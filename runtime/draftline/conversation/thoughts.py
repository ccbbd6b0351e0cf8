"""Tells the thought that opens an answer from the rest, and ends it when its budget is spent."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from draftline.conversation.source import SPACES
from draftline.text.stops import partial_start

# How long a budget waits for a mark or a character that is half written.
_GRACE_TOKENS = 8


class Thinking(NamedTuple):
    opening: str
    closing: str


THINKING_MARKS = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    Thinking("<|channel>thought", "<channel|>"),  # Gemma 4
)


class _Place(Enum):
    BEFORE = auto()
    JUST_OPENED = auto()
    INSIDE = auto()
    JUST_CLOSED = auto()
    AFTER = auto()


class Thoughts:
    def __init__(self, marks: Thinking, *, is_open: bool, verbatim: bool = False) -> None:
        """A thought that is `verbatim` keeps its marks, and the spaces around them."""
        self._marks = marks
        self._verbatim = verbatim
        self._place = _Place.JUST_OPENED if is_open else _Place.BEFORE
        self._held = ""

    @property
    def is_open(self) -> bool:
        return self._place in (_Place.JUST_OPENED, _Place.INSIDE)

    @property
    def is_undecided(self) -> bool:
        """Whether a mark may be on its way."""
        return self._place is _Place.BEFORE or bool(self._held.strip(SPACES))

    def push(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """What is now known to be thought, and what to be the rest of the answer."""
        self._held += text
        (opening, closing), thought = self._marks, ""
        if self._place is _Place.BEFORE:
            words = self._held.lstrip(SPACES)
            if words.startswith(opening):
                thought += self._take_framing(len(self._held) - len(words) + len(opening))
                self._place = _Place.JUST_OPENED
            elif is_last or not opening.startswith(words):
                self._place = _Place.AFTER
        if self._place is _Place.JUST_OPENED:
            thought += self._take_spaces(then=_Place.INSIDE)
        if self._place is _Place.INSIDE:
            if is_closed := (end := self._held.find(closing)) >= 0:
                self._place = _Place.JUST_CLOSED
            else:
                end = len(self._held) if is_last else partial_start(self._held, closing)
            words = self._take(len(self._held[:end].rstrip(SPACES)))
            thought += words
            if is_closed or is_last:
                thought += self._take_framing(end - len(words) + len(closing))
        if self._place is _Place.JUST_CLOSED:
            thought += self._take_spaces(then=_Place.AFTER)
        return thought, self._take(len(self._held)) if self._place is _Place.AFTER else ""

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _take_framing(self, count: int) -> str:
        framing = self._take(count)
        return framing if self._verbatim else ""

    def _take_spaces(self, then: _Place) -> str:
        spaces = self._take_framing(len(self._held) - len(self._held.lstrip(SPACES)))
        if self._held:
            self._place = then
        return spaces


class ThinkingBudget:
    """It depends only on the tokens before, so drafts and the target meet it alike."""

    def __init__(
        self,
        tokens: int,
        marks: Thinking,
        is_open: bool,
        closing_ids: Sequence[int],
        text_of: Callable[[Sequence[int]], str],
    ) -> None:
        self._marks, self._is_open = marks, is_open
        self._closing_ids = closing_ids
        self._text_of = text_of
        self.positions = range(tokens, tokens + _GRACE_TOKENS + len(closing_ids))
        """Those of the answer at which it may dictate."""

    def dictated(self, written: Sequence[int]) -> int | None:
        """The token that must come next, if any."""
        first = self.positions.start
        for end in range(first, min(len(written), first + _GRACE_TOKENS) + 1):
            thoughts = Thoughts(self._marks, is_open=self._is_open)
            thoughts.push(text := self._text_of(written[:end]))
            may_wait = thoughts.is_undecided or text.endswith("\N{REPLACEMENT CHARACTER}")
            if not may_wait or end == first + _GRACE_TOKENS:
                rest = self._closing_ids[len(written) - end :]
                return rest[0] if thoughts.is_open and rest else None
        return None
