"""A backend, with a record of the tokens in each of its cache slots."""

from collections.abc import Iterator, Sequence

from draftline.backends.base import Backend, Logits

# A slot's tail this short is cheaper to recompute than a slot is worth.
_DISPOSABLE_TOKENS = 32


class CachedModel:
    """The record changes only after a pass succeeds, so requests can fail or vanish freely."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._cached: dict[int, list[int]] = {slot: [] for slot in range(backend.slots)}
        """By slot, least recently used first."""
        self.slot = 0
        self.tokens = self._cached[self.slot]
        """What the slot in use holds."""
        self._last_pass: Sequence[int] = ()

    def rewind(self, prefix: list[int]) -> int:
        """Takes the slot that suits `prefix`, cuts it back to match, and returns its length."""
        if prefix == self.tokens:
            return len(prefix)
        shared = {slot: shared_length(cached, prefix) for slot, cached in self._cached.items()}
        suitable = [
            slot
            for slot, cached in self._cached.items()
            if len(cached) - shared[slot] <= max(shared[slot], _DISPOSABLE_TOKENS)
        ]
        self.slot = max(
            suitable,
            key=lambda slot: (shared[slot], -len(self._cached[slot])),
            default=next(iter(self._cached)),
        )
        self.tokens = self._cached[self.slot] = self._cached.pop(self.slot)
        del self.tokens[shared[self.slot] :]
        return len(self.tokens)

    def prefill(self, prefix: list[int]) -> Iterator[None]:
        """Caches `prefix`, yielding after each chunk so that the caller can give up."""
        chunk = self.backend.prefill_chunk
        for start in range(self.rewind(prefix), len(prefix), chunk):
            tokens = prefix[start : start + chunk]
            self.backend.prefill(self.slot, start, self._embeddable(tokens))
            self._extend(tokens, range(len(tokens)))
            yield

    def run(
        self, start: int, tokens: Sequence[int], parents: Sequence[int], wanted: Sequence[int]
    ) -> Sequence[Logits]:
        """Runs a tree after the first `start` cached tokens. None of it is cached until `keep`."""
        del self.tokens[start:]
        self._last_pass = tokens
        return self.backend.verify(self.slot, start, self._embeddable(tokens), parents, wanted)

    def keep(self, path: Sequence[int]) -> None:
        self.backend.keep(self.slot, len(self.tokens), path)
        self._extend([self._last_pass[row] for row in path], path)

    def clear(self) -> None:
        for cached in self._cached.values():
            cached.clear()

    def _extend(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """The last pass's `rows`, which ran these tokens, are now in the cache."""
        self.tokens.extend(tokens)

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        """A target's table can be padded further than its draft's. Any stand-in will do there."""
        size = self.backend.vocab_size
        return [token if token < size else 0 for token in tokens]


def shared_length(first: list[int], second: list[int]) -> int:
    most = min(len(first), len(second))
    # Most often they part in the last few tokens, where a draft was rejected.
    shared = max(0, most - _DISPOSABLE_TOKENS)
    if first[:shared] != second[:shared]:
        shared = 0
    while shared < most and first[shared] == second[shared]:
        shared += 1
    return shared
