"""Puts a program's weights on the device, in the order in which matrix.cuh loads them."""

from collections.abc import Callable, Iterator
from itertools import accumulate, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.backends.gpu.stream import CudaStream
from draftline.backends.gpu_kernels import arguments
from draftline.backends.gpu_kernels.arguments import FLOAT_FORMAT, FORMATS, PANEL, STEP, UNIT
from draftline.bundle.program import (
    Attention,
    Embed,
    Gain,
    Gathered,
    Linear,
    Matrix,
    Program,
    Rotation,
)
from draftline.errors import BundleError

_STAGING_BYTES = 1 << 22
_ALIGNMENT = 256
_HALF_PANEL = PANEL // 2


def panel_count(matrix: Matrix) -> int:
    """A gated panel has half as many columns, and a gated matrix half as many results."""
    return -(-matrix.outputs // PANEL)


def level_bytes(matrix: Matrix) -> int:
    return panel_count(matrix) * PANEL * -(-matrix.inputs // UNIT) * UNIT * matrix.bits // 8


def scale_bytes(matrix: Matrix) -> int:
    return panel_count(matrix) * PANEL * matrix.blocks * 2


class DeviceWeights:
    """They share one allocation, since the driver rounds each large one up to 2 MB. The host
    holds only a few panels at a time."""

    def __init__(self, allocate: Callable[[int], int], program: Program, positions: int) -> None:
        self._positions = positions
        matrices, self._arrays = _matrices(program), _vectors(program)
        rotations = list(_rotations(program))
        sizes = [m.experts * size(m) for m, _ in matrices for size in (level_bytes, scale_bytes)]
        sizes += [array.nbytes for array in self._arrays]
        sizes += [4 * positions * rotation.width for rotation in rotations for _ in range(2)]
        *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        start = allocate(max(total, 1))
        places = (start + offset for offset in offsets)
        self._matrices = {key: (next(places), next(places)) for key in matrices}
        self._vectors = {id(array): next(places) for array in self._arrays}
        self.rotations = {rotation: (next(places), next(places)) for rotation in rotations}

    def upload(self, stream: CudaStream) -> None:
        staging = stream.allocate_pinned(_STAGING_BYTES)
        for address, array in self._contents():
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, len(content), _STAGING_BYTES):
                piece = content[start : start + _STAGING_BYTES]
                staging[: len(piece)] = piece
                stream.upload(address + start, staging[: len(piece)])
                stream.synchronize()

    def matrix(self, matrix: Matrix, gate: int = 0) -> arguments.Matrix:
        addresses = self._matrices[matrix, bool(gate)]
        shape = (matrix.outputs, matrix.inputs, matrix.bits, matrix.block, gate, matrix.uneven)
        return arguments.Matrix(*addresses, *shape)

    def vector(self, vector: Floats | Gain | None) -> int:
        vector = vector.values if isinstance(vector, Gain) else vector
        return 0 if vector is None else self._vectors[id(vector)]

    def _contents(self) -> Iterator[tuple[int, NDArray[Any]]]:
        for (matrix, gated), (levels, scales) in self._matrices.items():
            panels = panel_count(matrix)
            panel_levels, panel_scales = (
                level_bytes(matrix) // panels,
                scale_bytes(matrix) // panels,
            )
            step = max(1, _STAGING_BYTES // panel_levels)
            for expert, first in product(range(matrix.experts), range(0, panels, step)):
                packed = _pack(matrix, gated, expert, first, min(step, panels - first))
                yield levels + (expert * panels + first) * panel_levels, packed[0]
                yield scales + (expert * panels + first) * panel_scales, packed[1]
        for array in self._arrays:
            yield self._vectors[id(array)], array
        for rotation, addresses in self.rotations.items():
            tables = (table[: self._positions] for table in rotation.tables(self._positions))
            yield from zip(addresses, tables, strict=True)


def _matrices(program: Program) -> list[tuple[Matrix, bool]]:
    """Each once, with whether it is gated."""
    used = [(step.table, False) for step in program.steps if isinstance(step, Embed)]
    used += [
        (step.matrix, bool(step.gate))
        for step in program.steps
        if isinstance(step, Linear | Gathered)
    ]
    for matrix, _ in used:
        is_whole = matrix.block == STEP or matrix.inputs % matrix.block == 0
        if (matrix.bits, matrix.block) not in (*FORMATS, FLOAT_FORMAT) or not is_whole:
            raise BundleError(
                f"the GPU kernels don't take {matrix.inputs} inputs of {matrix.bits} bits in "
                f"blocks of {matrix.block}; export the bundle again"
            )
    return list(dict.fromkeys(used))


def _vectors(program: Program) -> list[Floats]:
    fields = (field for step in program.steps for field in vars(step).values())
    arrays = (field.values if isinstance(field, Gain) else field for field in fields)
    return list({id(array): array for array in arrays if isinstance(array, np.ndarray)}.values())


def _rotations(program: Program) -> Iterator[Rotation]:
    steps = (step for step in program.steps if isinstance(step, Attention))
    return iter(dict.fromkeys(step.rotation for step in steps if step.rotation))


def _pack(
    matrix: Matrix, gated: bool, expert: int, first: int, panels: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The levels and the scales of a run of panels."""
    levels, scales = _panel_rows(matrix, gated, expert, first, panels)
    bits = scales.view(np.uint32)
    if (bits & 0xFFFF).any():
        raise BundleError("the bundle's weight scales are damaged; export it again")
    halves = (bits >> 16).astype(np.uint16).transpose(0, 3, 2, 1)
    if matrix.bits == 32:
        return levels.view(np.float32).transpose(0, 3, 2, 1), halves
    # A word is a lane's 8 inputs. The axes are panel, half, g, unit, step and t.
    words = levels.view(f"u{matrix.bits}").reshape(panels, 2, _HALF_PANEL, -1, 2, 4)
    order = (0, 3, 4, 2, 5, 1) if matrix.bits == 8 else (0, 3, 2, 5, 4, 1)
    return words.transpose(order), halves


def _panel_rows(
    matrix: Matrix, gated: bool, expert: int, first: int, panels: int
) -> tuple[NDArray[np.uint8], Floats]:
    """[panel, half, g, ...], padded with zeros. A gated panel's halves are its gate and its up."""
    parts, height = (2, _HALF_PANEL) if gated else (1, PANEL)
    part_rows, start = matrix.outputs // parts, first * height
    count = min(panels * height, part_rows - start)
    row_bytes = -(-matrix.inputs // UNIT) * UNIT * matrix.bits // 8
    levels = np.zeros((parts, panels * height, row_bytes), np.uint8)
    scales = np.zeros((parts, panels * height, matrix.blocks), np.float32)
    for part in range(parts):
        row = expert * matrix.outputs + part * part_rows + start
        stored, scales[part, :count] = matrix.read(row, row + count)
        levels[part, :count, : stored.shape[1]] = stored

    def by_panel(rows: NDArray[Any]) -> NDArray[Any]:
        ordered = np.ascontiguousarray(rows.reshape(parts, panels, height, -1).swapaxes(0, 1))
        return ordered.reshape(panels, 2, _HALF_PANEL, -1)

    return by_panel(levels), by_panel(scales)
