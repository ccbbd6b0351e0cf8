"""A bundle's tokens as bytes, which grammars and logprobs need. The table is made on first use."""

from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import tokenizers

from draftline.errors import OptionError, needs_extra

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Vocabulary:
    def __init__(self, tokenizer_json: str, size: int, end_tokens: Collection[int]) -> None:
        """`size` is the target's, which can be padded beyond the tokenizer's."""
        self.size = size
        self.end_tokens = end_tokens
        self._json = tokenizer_json
        self.trie = lru_cache(maxsize=4)(self._make_trie)

    def token_bytes(self, token: int) -> bytes:
        return self._own[0].decode_bytes([token])

    def _make_trie(self, shown: frozenset[int]) -> "LLTokenizer":
        """Text can match the special tokens that are `shown`, such as a tool call's markers."""
        trie, printed = self._own
        from llguidance import LLTokenizer, TokenizerWrapper

        table = TokenizerWrapper(_TokenTable(trie, (printed | shown) - set(self.end_tokens)))
        return LLTokenizer(
            table, n_vocab=trie.vocab_size, eos_token=sorted(self.end_tokens) or None
        )

    @cached_property
    def _own(self) -> tuple["LLTokenizer", set[int]]:
        """llguidance's reading, and the added tokens, like <think>, that it takes for special."""
        with needs_extra("serve"):
            from llguidance import LLTokenizer

        tokenizer = tokenizers.Tokenizer.from_str(self._json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        size, ends = max(self.size, tokenizer.get_vocab_size()), sorted(self.end_tokens) or None
        try:
            trie = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=ends)
        except ValueError as error:
            raise OptionError(
                f"structured output, tools and logprobs can't use this model's tokenizer: {error}"
            ) from error
        added = tokenizer.get_added_tokens_decoder().items()
        return trie, {token for token, entry in added if not entry.special}


class _TokenTable:
    """What llguidance's TokenizerWrapper reads."""

    def __init__(self, trie: "LLTokenizer", printed: set[int]) -> None:
        ids = range(trie.vocab_size)
        self.tokens = [trie.decode_bytes([token]) for token in ids]
        self.special_token_ids = [t for t in ids if trie.is_special_token(t) and t not in printed]
        self.eos_token_id = trie.eos_token
        self.bos_token_id = None
        self._special = set(self.special_token_ids)
        self._trie = trie

    def __call__(self, text: bytes) -> list[int]:
        """Text that a grammar forces. Where it spells a special token, it is written by letters."""
        ids = []
        for token in self._trie.tokenize_bytes(text):
            letters = self.tokens[token].decode(errors="replace") if token in self._special else ""
            ids += [t for letter in letters for t in self._trie.tokenize_str(letter)] or [token]
        return ids
