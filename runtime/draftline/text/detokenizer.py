"""Turns tokens into text as they come, without splitting a character."""

from collections.abc import Callable, Sequence
from os.path import commonprefix

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 16
_LONGEST_WINDOW = 64


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after the last whole piece.

    tokenizers' DecodeStream can't be flushed, so it loses an answer that ends inside a character.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], context: Sequence[int] = ()) -> None:
        """`context` is text that the tokens continue, which decides on a leading space."""
        self._decode = decode
        # Byte fallback spoils a whole run of bytes if it starts in the middle of a character.
        ends = [list(context[-count:]) for count in range(1, _CONTEXT_TOKENS + 1)]
        self._window = next((end for end in ends if _is_sound(decode(end))), ends[-1])
        self._piece_start = len(self._window)
        self._sent = decode(self._window)
        """The window's text that is not to be given again."""

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        if self._sent.startswith(whole):
            if not self._decode([token, token]):  # one space alone gives no text either
                self._window.pop()
            return self._shorten(text)
        fresh, self._sent = self._unsent(whole), whole
        if whole == text:
            piece = self._window[self._piece_start :]
            # A piece with no text of its own, such as a special token, is no context for the next.
            if _is_sound(piece_text := self._decode(piece)):
                self._window, self._sent = piece, piece_text
            self._piece_start = len(self._window)
        return fresh + self._shorten(text)

    def flush(self) -> str:
        """What was held back because it might have become a character."""
        return self._unsent(self._decode(self._window))

    def _shorten(self, text: str) -> str:
        """Gives up on the older of a run of stray bytes, which would be decoded again and again."""
        if (length := len(self._window)) <= _LONGEST_WINDOW:
            return ""
        for cut in range(length - _CONTEXT_TOKENS, 0, -1):
            rest = self._decode(self._window[cut:])
            if text.endswith(rest):
                older = text[: len(text) - len(rest)]
                fresh = "" if self._sent.startswith(older) else self._unsent(older)
                self._window, self._sent = self._window[cut:], self._sent[len(older) :]
                self._piece_start = 0
                return fresh
        return ""

    def _unsent(self, text: str) -> str:
        kept = len(commonprefix([self._sent, text]))  # noqa: RUF071  (by character, as it does)
        # While a run of bytes is incomplete, byte fallback shows each of them as one mark.
        sent_bytes = sum(map(_byte_count, self._sent[kept:]))
        while kept < len(text) and (sent_bytes := sent_bytes - _byte_count(text[kept])) >= 0:
            kept += 1
        return text[kept:]


def _byte_count(character: str) -> int:
    return 1 if character == _INCOMPLETE else len(character.encode())


def _is_sound(text: str) -> bool:
    return bool(text) and _INCOMPLETE not in text
