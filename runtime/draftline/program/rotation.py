"""Rotary position embeddings, and their tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftline.arrays import Floats

_TERMS = range(13, -1, -1)  # enough for 1e-14 between -pi and pi
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in _TERMS]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in _TERMS]


@dataclass(frozen=True)
class QueryAngles:
    """Queries turn as if `lead` positions later, and grow with the logarithm of whole periods."""

    lead: int = 0
    growth: float = 0.0
    period: int = 1

    def scales(self, positions: int) -> Floats:
        periods = np.arange(positions) // self.period
        return np.asarray(1 + self.growth * np.log1p(periods), np.float32)


@dataclass(frozen=True)
class Rotation:
    """It turns a head's first 2 * len(frequencies) values, and leaves the rest."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    queries: QueryAngles | None = None

    @property
    def width(self) -> int:
        """Of a table, for each position."""
        return len(self.frequencies) * (2 if self.queries else 1)

    @property
    def of_keys(self) -> "Rotation":
        return Rotation(self.frequencies, self.magnitude)

    def tables(self, positions: int) -> tuple[Floats, Floats]:
        """Cosines and sines. With query angles, each position has the keys' and the queries'."""
        if not (queries := self.queries):
            return _tables(self.frequencies, self.magnitude, positions)
        cos, sin = _tables(self.frequencies, self.magnitude, positions + queries.lead)
        scales = queries.scales(positions)[:, None]
        cos, sin = (np.stack([t[:positions], t[queries.lead :] * scales], 1) for t in (cos, sin))
        return cos, sin


def _tables(
    frequencies: Sequence[float], magnitude: float, positions: int
) -> tuple[Floats, Floats]:
    """Cosines and sines, [positions, frequencies]. Angles round in float32, as in training.

    They are series, because a library's cosine may round differently on another machine.
    """
    angles = np.outer(np.arange(positions, dtype=np.float32), np.array(frequencies, np.float32))
    near_zero = (angles.astype(np.float64) + math.pi) % math.tau - math.pi
    squares = near_zero * near_zero
    cosines, sines = np.polyval(_COSINE, squares), near_zero * np.polyval(_SINE, squares)
    return (cosines * magnitude).astype(np.float32), (sines * magnitude).astype(np.float32)
