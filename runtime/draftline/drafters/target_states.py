"""Keeps the target's hidden states beside its cache, so that a head can catch up at any time."""

from collections.abc import Sequence

import numpy as np

from draftline.arrays import Floats
from draftline.backends.base import Backend
from draftline.cache.cached_model import CachedModel


class RecordedTarget(CachedModel):
    def __init__(self, backend: Backend, taps: Sequence[int]) -> None:
        super().__init__(backend)
        self.taps = list(taps)
        width = backend.hidden.shape[1]
        self.states: Floats = np.zeros((backend.slots, backend.max_context, width), np.float32)
        self.readers: list[StateReader] = []

    def _extend(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        start = len(self.tokens)
        super()._extend(tokens, rows)
        if self.readers:
            self.states[self.slot, start : start + len(rows)] = self.backend.hidden[rows]
        for reader in self.readers:
            reader.forget(start)


class StateReader:
    """One head's view of the states, and its place in each slot. Its cache uses the same slots."""

    def __init__(self, target: RecordedTarget, taps: Sequence[int]) -> None:
        self._target = target
        self._places = [target.taps.index(tap) for tap in taps]
        self._read = [0] * target.backend.slots
        target.readers.append(self)

    @property
    def slot(self) -> int:
        return self._target.slot

    @property
    def position(self) -> int:
        """How many of the target's cached tokens the head has taken in, as they are now."""
        return min(self._read[self.slot], len(self._target.tokens))

    def advance(self, position: int) -> None:
        self._read[self.slot] = position

    def forget(self, start: int) -> None:
        self._read[self.slot] = min(self._read[self.slot], start)

    def rows(self, start: int, end: int) -> Floats:
        states = self._target.states[self.slot]
        by_tap = states.reshape(len(states), len(self._target.taps), -1)
        return np.hstack([by_tap[start:end, place] for place in self._places])
