"""Keeps a message's text as text, where it spells one of the tokenizer's special tokens.

Each such spelling is broken by a few secret characters while the template runs. What is still whole
after that is the template's own.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import tokenizers

_PRIVATE_USE = range(0xF0000, 0xFFFFE)
_BREAKER_LENGTH = 4


class SpecialText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().items()
        self.tokens = {number: token for number, token in added if token.special}
        spellings = sorted((token.content for token in self.tokens.values()), key=len, reverse=True)
        self._spelled = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._starts = re.compile(f"(?={self._spelled.pattern})(?s:.)")

    def choose_breaker(self, value: object) -> str | None:
        """None where no string in `value` spells a special token."""
        if not any(map(self._spelled.search, _strings(value))):
            return None
        return "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in range(_BREAKER_LENGTH))

    def broken(self, value: Any, breaker: str) -> Any:
        if isinstance(value, str):
            return self._starts.sub(lambda first: first[0] + breaker, value)
        if isinstance(value, Mapping):
            return {self.broken(k, breaker): self.broken(v, breaker) for k, v in value.items()}
        return (
            [self.broken(item, breaker) for item in value]
            if isinstance(value, list | tuple)
            else value
        )

    def encode(self, text: str, breaker: str) -> list[int]:
        tokenizer, stand_ins, originals = self._plain
        text = self._spelled.sub(lambda whole: stand_ins[whole[0]], text).replace(breaker, "")
        return [originals.get(n, n) for n in tokenizer.encode(text, add_special_tokens=False).ids]

    @cached_property
    def _plain(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer that reads special spellings as text, and has a secret one for each token.
        Encoding the text between the tokens piece by piece would change its spaces."""
        tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        secret = secrets.token_hex()
        tokenizer.encode_special_tokens = True
        stand_ins = {token.content: f"\0{secret}:{n};" for n, token in self.tokens.items()}
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    stand_ins[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in self.tokens.values()
            ]
        )
        originals = {tokenizer.token_to_id(stand_ins[t.content]): n for n, t in self.tokens.items()}
        return tokenizer, stand_ins, originals


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)
