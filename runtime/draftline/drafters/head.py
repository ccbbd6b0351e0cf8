"""A draft head's graph, with its inputs and its vocabulary."""

from functools import cached_property

import numpy as np

from draftline.arrays import Floats, Ids
from draftline.bundle.folder import Bundle
from draftline.bundle.manifest import HeadInfo
from draftline.cache.pool import Cache
from draftline.devices.base import Device, Logits
from draftline.errors import BundleError

# Finite, so that a grammar which allows only such tokens still leaves a distribution.
_ABSENT = -1e4


class HeadGraph:
    def __init__(self, bundle: Bundle, role: str, info: HeadInfo, device: Device) -> None:
        target = bundle.manifest.models["target"]
        self.name = role
        self.info = info
        self.device = device
        self._vocab_size = target.vocab_size
        self._ids = _read_vocabulary(bundle, role, info.vocabulary) if info.vocabulary else None
        by_tap = np.arange(target.states_out).reshape(len(target.taps), -1)
        places = [target.taps.index(tap) for tap in bundle.manifest.models[role].taps]
        self._columns = by_tap[places].ravel()

    def read_states(self, target: Cache, start: int, end: int) -> Floats:
        """The target's states at these positions, from the taps that this head reads."""
        return target.states(start, end).take(self._columns, axis=1)

    def for_target(self, logits: Logits) -> Logits:
        """From logits that cover the head's own vocabulary."""
        return logits if self._ids is None else _MappedLogits(logits, self._ids, self._vocab_size)


class _MappedLogits:
    def __init__(self, logits: Logits, ids: Ids, vocab_size: int) -> None:
        self._logits = logits
        self._ids = ids
        self._vocab_size = vocab_size

    def top(self, count: int) -> tuple[Ids, Floats]:
        places, scores = self._logits.top(count)
        return self._ids[places], scores

    def logprob(self, token: int) -> float:
        places = np.flatnonzero(self._ids == token)
        return self._logits.logprob(int(places[0])) if len(places) else -np.inf

    def full(self) -> Floats:
        return self._row

    def sampled(self) -> None:
        return None

    @cached_property
    def _row(self) -> Floats:
        row = np.full(self._vocab_size, _ABSENT, np.float32)
        row[self._ids] = self._logits.full()
        return row


def _read_vocabulary(bundle: Bundle, role: str, file: str) -> Ids:
    path, models = bundle.folder / file, bundle.manifest.models
    try:
        ids: Ids = np.load(path).astype(np.intp)
    except (EOFError, OSError, ValueError) as error:
        raise BundleError(f"can't read {path}: {error}") from error
    known = (ids >= 0) & (ids < models["target"].vocab_size)
    if ids.shape != (models[role].vocab_size,) or not known.all():
        raise BundleError(f"{path} doesn't match its head; copy or export the bundle again")
    return ids
