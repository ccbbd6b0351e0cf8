"""The kernels' four-bit format: 16 uneven levels, chosen so that their errors cancel.

A row's error e costs e H e, where H is the inputs' second moment. Weights are rounded in turn, and
the later ones make up for the earlier, as in GPTQ (arXiv 2210.17323). Here H is a diagonal plus a
few strong directions, so all that a block inherits is the error so far along each of those. Time
and memory then grow with the matrix, and not with the square of its width.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.bundle.kernel_format import UNEVEN_LEVELS
from draftline_export.weights.quantize import (
    Scheme,
    best_scales,
    inverse_of,
    storable,
    two_to_a_byte,
)

LEVELS = np.array(UNEVEN_LEVELS, np.float32)
# Whole halves, since every midpoint of two levels is one.
_LOWEST_HALF = 2 * UNEVEN_LEVELS[0]
_HALVES = np.arange(_LOWEST_HALF, 2 * UNEVEN_LEVELS[-1]) + 0.5
_NEAREST = np.abs(_HALVES[:, None] / 2 - LEVELS).argmin(axis=1).astype(np.uint8)
_NEAREST_LEVELS = LEVELS[_NEAREST]
# What a block's largest weight may map to. Past 32 it is clipped, for a finer step on the rest.
_PEAK_LEVELS = (-28.0, -29.6, -30.8, -32.0, -33.2, -34.8, 28.0)


class Inputs(NamedTuple):
    """A matrix's inputs have the second moment diag(importance) + directions @ directions.T."""

    importance: Floats
    directions: NDArray[Any]


class _Block(NamedTuple):
    directions: Floats
    shifts: Floats
    """From the earlier blocks' error along the directions, to what makes up for it here."""
    feedback: Floats
    """Row i is how far weight i follows the error of each one before it in the block."""
    importance: Floats
    """Of each weight's error, of which the later weights can cancel no more."""


class UnevenQuantizer:
    def __init__(self, width: int, scheme: Scheme, inputs: Inputs | None = None) -> None:
        self._scheme = scheme
        self._padding = padding = -width % scheme.block
        importance, directions = inputs or (np.ones(width), np.zeros((width, 0)))
        self._blocks = _plan(
            np.pad(importance, (0, padding), constant_values=1e-6).reshape(-1, scheme.block),
            np.pad(directions.astype(np.float64), ((0, padding), (0, 0))),
        )

    def __call__(self, rows: Floats) -> tuple[NDArray[np.uint8], Floats]:
        """As `quantize`."""
        # Transposed, each step runs along whole vectors.
        columns = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, self._padding))).T)
        columns = columns.reshape(len(self._blocks), -1, len(rows))
        levels = np.empty(columns.shape, np.uint8)
        scales = np.empty((len(self._blocks), len(rows)), np.float32)
        error = np.zeros((self._blocks[0].directions.shape[1], len(rows)), np.float32)
        for index, (block, weights) in enumerate(zip(self._blocks, columns, strict=True)):
            wanted = weights + block.shifts @ error
            high, low = wanted.max(axis=0), wanted.min(axis=0)
            tried = [np.where(high > -low, high, low) / level for level in _PEAK_LEVELS]
            best = best_scales(wanted, block.importance[:, None], tried, _nearest_levels)
            scales[index] = scale = storable(best, self._scheme, carry=0x8000)
            wanted *= inverse_of(scale)
            if len(error):
                _feed_back(wanted, block.feedback)
            levels[index] = _NEAREST.take(_half_of(wanted), mode="clip")
            error += block.directions.T @ (weights - LEVELS.take(levels[index]) * scale)
        return two_to_a_byte(levels.transpose(2, 0, 1)), np.ascontiguousarray(scales.T)


def _plan(importance: Floats, directions: Floats) -> list[_Block]:
    """From the last block back. `cost` prices an error that later blocks will do their best to
    cancel."""
    blocks, cost = [], np.eye(directions.shape[1])
    for diagonal, own in zip(
        importance[::-1], np.split(directions, len(importance))[::-1], strict=True
    ):
        priced = own @ cost
        moment = np.diag(diagonal) + priced @ own.T
        shifts = np.linalg.solve(moment, priced)
        cost -= priced.T @ shifts
        upper = np.linalg.cholesky(moment[::-1, ::-1])[::-1, ::-1]
        parts = (own, shifts, (upper / upper.diagonal()).T, upper.diagonal() ** 2)
        blocks.append(_Block(*(np.ascontiguousarray(part, np.float32) for part in parts)))
    return blocks[::-1]


def _feed_back(wanted: Floats, feedback: Floats) -> None:
    """Moves each of a block's weights to where its nearest level is the best one."""
    errors = wanted.copy()
    for index, row in enumerate(wanted):
        row += feedback[index, :index] @ errors[:index]
        errors[index] -= _nearest_levels(row)


def _half_of(values: Floats) -> NDArray[np.int32]:
    return (2 * values - _LOWEST_HALF).astype(np.int32)


def _nearest_levels(values: Floats) -> Floats:
    return np.asarray(_NEAREST_LEVELS.take(_half_of(values), mode="clip"))
