"""The pool and the cache of a model with recurrent layers.

A state can't be cut short, so a text is reused only from where one was saved. No slot changes once
it is written, so saving one copies nothing, and its log serves each of the positions in it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from draftline.arrays import Floats
from draftline.backends.base import NO_SLOT, Backend, Recurrence, Segment, logged_part
from draftline.cache.pages import Keys, Page, shared_length
from draftline.cache.pool import Cache, CachePool

_SLOTS_PER_CACHE = 2


def pool_for(backend: Backend, *, keeps_states: bool = False) -> CachePool:
    kind = RecurrentPool if backend.recurrent_slots else CachePool
    return kind(backend, keeps_states=keeps_states)


class _State(NamedTuple):
    """What a text leads to: a slot, after some rows of its log."""

    keys: list[Hashable]
    slot: int
    replayed: list[int]

    def cut_to(self, keys: Keys) -> "_State | None":
        settled = len(self.keys) - len(self.replayed)
        if keys[:settled] != self.keys[:settled]:
            return None
        count = shared_length(keys[settled : len(self.keys)], self.keys[settled:])
        return _State(self.keys[: settled + count], self.slot, self.replayed[:count])


class RecurrentPool(CachePool):
    def __init__(self, backend: Backend, *, keeps_states: bool = False) -> None:
        super().__init__(backend, keeps_states=keeps_states)
        self.open_caches = 0
        self.users: Counter[int] = Counter()
        self._saved: dict[int, _State] = {}
        """Least recently used first."""

    def cached_length(self, keys: Keys) -> int:
        return len(self._furthest_state(keys).keys)

    def open(self, keys: Keys, positions: int) -> Cache | None:
        if _SLOTS_PER_CACHE * (self.open_caches + 1) > self.backend.recurrent_slots:
            return None
        # Pages that reach further than any state show where texts part.
        fork, start = super().cached_length(keys), self._furthest_state(keys).keys
        if cache := super().open(start, positions):
            cache.expect_fork(len(keys))
            if fork > len(start) + self.backend.max_rows:
                cache.expect_fork(fork)
        return cache

    def forget(self) -> None:
        super().forget()
        self._saved.clear()

    def save(self, state: _State) -> None:
        if state.slot != NO_SLOT:
            self._saved[state.slot] = self._saved.pop(
                state.slot, state._replace(keys=[*state.keys])
            )

    def take_slot(self) -> int:
        """With none free, it takes the place of the oldest saved state."""
        free = (slot for slot in range(self.backend.recurrent_slots) if slot not in self._saved)
        slot = next(slot for slot in (*free, *self._saved) if not self.users[slot])
        self._saved.pop(slot, None)
        self.users[slot] += 1
        return slot

    def _new_cache(self, pages: list[Page], keys: Keys) -> Cache:
        self.save(state := self._furthest_state(keys, sum(len(page.keys) for page in pages)))
        return _RecurrentCache(self, pages, state)

    def _furthest_state(self, keys: Keys, in_pages: int | None = None) -> _State:
        keys = list(keys[: super().cached_length(keys) if in_pages is None else in_pages])
        states = filter(None, (state.cut_to(keys) for state in self._saved.values()))
        return max([_State([], NO_SLOT, []), *states], key=lambda state: len(state.keys))


class _RecurrentCache(Cache):
    _pool: RecurrentPool

    def __init__(self, pool: RecurrentPool, pages: list[Page], state: _State) -> None:
        super().__init__(pool, pages)
        self._state = state
        self._forks: set[int] = set()
        self._target = NO_SLOT
        self._rows = 0
        """Of the segment that writes the target."""
        self._is_open = True
        pool.open_caches += 1
        pool.users[state.slot] += 1

    def prepare(self, segment: Segment) -> Segment:
        if self._target == NO_SLOT:
            self._target = self._pool.take_slot()
        self._rows, state = len(segment.tokens), self._state
        return segment._replace(recurrence=Recurrence(state.slot, state.replayed, self._target))

    def chunk_rows(self, most: int) -> int:
        """One ends at each fork, with a full log, since the next text may part a little before."""
        ahead = min((at - self.length for at in self._forks if at > self.length), default=most)
        before_log = ahead - self.backend.max_rows
        return before_log if 0 < before_log < most < ahead else min(most, ahead)

    def expect_fork(self, position: int) -> None:
        self._forks.add(position)

    def extend(self, keys: Keys, states: Floats | None = None) -> None:
        super().extend(keys, states)
        self._advance(keys, range(len(keys)))

    def keep(self, path: Sequence[int], keys: Keys, hidden: Floats) -> None:
        super().keep(path, keys, hidden)
        self._advance(keys, path)

    def release(self) -> None:
        super().release()
        if self._is_open:
            self._is_open = False
            self._pool.open_caches -= 1
            self._pool.users.subtract((self._state.slot, self._target))
            self._pool.save(self._state)

    def _advance(self, keys: Keys, path: Iterable[int]) -> None:
        if not keys:
            return
        text, slot, _ = self._state
        text += keys
        self._state = _State(
            text, self._target, logged_part(path, self._rows, self.backend.max_rows)
        )
        self._pool.users[slot] -= 1
        self._target = NO_SLOT
        if any(self.length - len(keys) < fork <= self.length for fork in self._forks):
            self._pool.save(self._state)
