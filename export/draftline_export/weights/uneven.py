"""Rounds to a format's 16 uneven levels, so that their errors cancel.

A row's error e costs e H e, where H is the inputs' second moment. Weights are rounded in turn, and
the later ones make up for the earlier, as in GPTQ (arXiv 2210.17323). Here H is a diagonal plus a
few strong directions, so all that a block inherits is the error so far along each of those. Time
and memory then grow with the matrix, and not with the square of its width.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.program.formats import Codes, WeightFormat
from draftline_export.weights.quantize import best_scales, inverse_of, storable, two_to_a_byte

# What a block's largest weight may map to, as a share of the lowest level. Past 1 it is clipped,
# for a finer step on the rest.
_PEAK_SHARES = (0.875, 0.925, 0.9625, 1, 1.0375, 1.0875)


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
    def __init__(self, width: int, form: WeightFormat, inputs: Inputs | None = None) -> None:
        self._form = form
        self._levels = np.array(form.levels, np.float32)
        low, high = min(form.levels), max(form.levels)
        self._peaks = (*(low * share for share in _PEAK_SHARES), high)
        self._lowest_half = 2 * low
        halves = np.arange(2 * low, 2 * high) + 0.5  # every midpoint of two levels is a whole one
        self._codes = np.abs(halves[:, None] / 2 - self._levels).argmin(axis=1).astype(np.uint8)
        self._levels_by_half = self._levels[self._codes]
        self._padding = padding = -width % form.block
        importance, directions = inputs or (np.ones(width), np.zeros((width, 0)))
        self._blocks = _plan(
            np.pad(importance, (0, padding), constant_values=1e-6).reshape(-1, form.block),
            np.pad(directions.astype(np.float64), ((0, padding), (0, 0))),
        )

    def __call__(self, rows: Floats) -> tuple[Codes, Floats]:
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
            tried = [np.where(high > -low, high, low) / level for level in self._peaks]
            best = best_scales(wanted, block.importance[:, None], tried, self._nearest_levels)
            scales[index] = scale = storable(best, self._form, carry=0x8000)
            wanted *= inverse_of(scale)
            if len(error):
                self._feed_back(wanted, block.feedback)
            levels[index] = self._codes.take(self._half_of(wanted), mode="clip")
            error += block.directions.T @ (weights - self._levels.take(levels[index]) * scale)
        return two_to_a_byte(levels.transpose(2, 0, 1)), np.ascontiguousarray(scales.T)

    def _feed_back(self, wanted: Floats, feedback: Floats) -> None:
        """Moves each of a block's weights to where its nearest level is the best one."""
        errors = wanted.copy()
        for index, row in enumerate(wanted):
            row += feedback[index, :index] @ errors[:index]
            errors[index] -= self._nearest_levels(row)

    def _half_of(self, values: Floats) -> NDArray[np.int32]:
        return (2 * values - self._lowest_half).astype(np.int32)

    def _nearest_levels(self, values: Floats) -> Floats:
        return np.asarray(self._levels_by_half.take(self._half_of(values), mode="clip"))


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
