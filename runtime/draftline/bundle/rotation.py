"""The tables of rotary position embeddings, for the exporter and the runtime alike."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from draftline.arrays import Floats

_TERMS = range(13, -1, -1)  # enough for 1e-14 between -pi and pi
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in _TERMS]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in _TERMS]


class QueryAngles(NamedTuple):
    """Queries turn as if `lead` positions later, and grow with the logarithm of whole periods."""

    lead: int = 0
    growth: float = 0.0
    period: int = 1

    def scales(self, positions: int) -> Floats:
        periods = np.arange(positions) // self.period
        return np.asarray(1 + self.growth * np.log1p(periods), np.float32)


def kernel_tables(entry: dict[str, Any], positions: int) -> tuple[Floats, Floats]:
    """For an entry of a graph's metadata. With query angles, [positions, 2, frequencies]."""
    queries = QueryAngles(*entry.get("queries", ()))
    cos, sin = rotation_tables(entry["frequencies"], entry["magnitude"], positions + queries.lead)
    if "queries" in entry:
        scales = queries.scales(positions)[:, None]
        cos, sin = (np.stack([t[:positions], t[queries.lead :] * scales], 1) for t in (cos, sin))
    return cos, sin


def rotation_tables(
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
