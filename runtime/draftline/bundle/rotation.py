"""The tables of rotary position embeddings, for the exporter and the runtime alike."""

import math
from collections.abc import Sequence

import numpy as np

from draftline.arrays import Floats

_TERMS = range(13, -1, -1)  # enough for 1e-14 between -pi and pi
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in _TERMS]
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in _TERMS]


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
