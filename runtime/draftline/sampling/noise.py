"""Counter-based Gumbel noise: a pure function of seed, output position and token id."""

import numpy as np

from draftline.arrays import Floats, Ids

LARGEST_NOISE = 22.88
"""Just above the noise of the largest 32-bit draw."""

_MASK = 2**64 - 1
# SplitMix64's increment, and the shifts and multipliers of its finalizer.
_INCREMENT = 0x9E3779B97F4A7C15
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def noise_stream(seed: int, position: int) -> int:
    """The part that a position's tokens share. runtime/kernels/cuda/summary.cuh has the rest."""
    return _mix(_mix(seed + _INCREMENT) + position * _INCREMENT)


def gumbel_noise(seed: int, position: int, ids: Ids) -> Floats:
    stream = noise_stream(seed, position)
    state = ids.astype(np.uint64) * np.uint64(_INCREMENT) + np.uint64(stream)
    for shift, multiplier in _MIXING:
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    uniform = ((state >> np.uint64(32)).astype(np.float64) + 0.5) * 2.0**-32
    noise: Floats = -np.log(-np.log(uniform))
    return noise


def _mix(state: int) -> int:
    state &= _MASK
    for shift, multiplier in _MIXING:
        state = (state ^ state >> shift) * multiplier & _MASK
    return state ^ state >> 31
