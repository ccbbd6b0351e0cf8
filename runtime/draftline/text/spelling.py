"""Tokens as bytes and back, with no normalizer or added space between, for pieces of a text."""

import re
from bisect import bisect
from functools import cached_property, lru_cache

import numpy as np
import tokenizers

from draftline.arrays import Ids

# About where tokenizers cut a text before they merge its bytes.
PIECE = re.compile(rb" ?\S{1,32}|\s{1,32}(?!\S)|\s")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
_CACHED = 2**14

# A byte-level vocabulary writes a visible byte as itself, and numbers the others from 256.
_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_LETTERS = {byte: 256 + n for n, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}
_BYTES = {letter: byte for byte, letter in _LETTERS.items()}


class Spelling:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._model = tokenizer.model
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)
        added = tokenizer.get_added_tokens_decoder()
        self._added: dict[int, bytes] = {
            token: entry.content.encode() for token, entry in added.items()
        }
        self.marks = {self._added[n]: n for n, entry in added.items() if entry.special}
        """The special tokens, by their text."""
        self.opening: list[int] = tokenizer.encode("").ids[:1]
        self._added_ids = {text: token for token, text in self._added.items()}
        self.bytes_of = lru_cache(_CACHED)(self._bytes_of)
        self.merged = lru_cache(_CACHED)(self._merged)

    def token_for(self, text: bytes) -> int | None:
        """The one token that spells it, if there is one."""
        if text in self._added_ids:
            return self._added_ids[text]
        written = self._written(text)
        token: int | None = self._model.token_to_id(written) if written else None
        return token

    def longer_than(self, text: bytes) -> Ids:
        """The tokens that start with it, and go on."""
        texts, ids = self._in_order
        return ids[bisect(texts, text) : bisect(texts, text + b"\xff")]

    @cached_property
    def _in_order(self) -> tuple[list[bytes], Ids]:
        tokens = range(self._tokenizer.get_vocab_size(with_added_tokens=False))
        pairs = sorted(
            (self._bytes_of(token), token) for token in tokens if token not in self._added
        )
        return [text for text, _ in pairs], np.array([token for _, token in pairs])

    def _bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token]
        written: str = self._tokenizer.id_to_token(token) or ""  # a table can be padded
        if self._is_byte_level:
            return written.translate(_BYTES).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(written):
            return bytes.fromhex(byte[1])
        return written.replace(_SPACE_MARK, " ").encode()

    def _merged(self, piece: bytes) -> tuple[int, ...]:
        if (whole := self.token_for(piece)) is not None:
            return (whole,)
        if written := self._written(piece):
            return tuple(token.id for token in self._model.tokenize(written))
        singles = (self._model.token_to_id(f"<0x{byte:02X}>") for byte in piece)
        return tuple(token for token in singles if token is not None)

    def _written(self, text: bytes) -> str | None:
        """As the vocabulary writes it. SentencePiece can't write a part of a character."""
        if self._is_byte_level:
            return text.decode("latin-1").translate(_LETTERS)
        try:
            return text.decode().replace(" ", _SPACE_MARK)
        except UnicodeDecodeError:
            return None
