"""Matrices in float16, and in the integer forms that TensorRT's DequantizeLinear takes.

TensorRT wants no zero point and positive scales: one a row in int8, and one a block in int4.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.errors import ExportError
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.weights.store import Weights

INT4_BLOCK = 64
"""The smallest that TensorRT supports."""

# Below 1, a block's largest weight is clipped, for a finer step on the rest.
_INT4_STEP_SHARES = (1.0, 0.93, 0.86, 0.8)
_HALF = np.finfo(np.float16)


@dataclass(frozen=True)
class Symmetric:
    levels: ir.ExternalTensor
    scales: ir.ExternalTensor
    block: int | None
    """None where a whole row shares a scale."""


def half_matrix(weights: Weights, matrix: Matrix) -> ir.ExternalTensor:
    """[outputs, inputs]"""
    return weights.store(matrix.name, lambda: (_half(p, matrix) for p in weights.pieces(matrix)))


def half_scales(weights: Weights, matrix: Matrix) -> ir.ExternalTensor:
    """The scales of `weights.quantized(matrix)`."""
    scales = weights.quantized(matrix).scales

    def convert() -> Iterator[NDArray[np.float16]]:
        yield _half(scales.numpy(), matrix)
        scales.release()

    return weights.store(f"{scales.name}.half", convert)


def symmetric_matrix(weights: Weights, matrix: Matrix) -> Symmetric:
    """In int8 where the matrix is sensitive, or where int4's block doesn't divide its rows."""
    int4 = weights.precision == "int4" and not matrix.sensitive and not matrix.inputs % INT4_BLOCK
    scale_pieces: list[Floats] = []

    def level_pieces() -> Iterator[NDArray[Any]]:
        for piece in weights.pieces(matrix):
            _half(np.abs(piece).max(keepdims=True), matrix)  # it is dequantized to float16
            levels, scales = _to_int4(piece) if int4 else _to_int8(piece)
            scale_pieces.append(scales)
            yield levels

    levels = weights.store(f"{matrix.name}.levels", level_pieces)
    scales = weights.store(f"{matrix.name}.scales", lambda: scale_pieces)
    if not int4:
        return Symmetric(levels, scales, None)
    nibbles = ir.ExternalTensor(
        levels.location,
        levels.offset,
        levels.length,
        ir.DataType.INT4,
        shape=ir.Shape((matrix.outputs, matrix.inputs)),
        name=str(levels.name),
        base_dir=levels.base_dir,
    )
    return Symmetric(nibbles, scales, INT4_BLOCK)


def _to_int8(rows: Floats) -> tuple[NDArray[np.int8], Floats]:
    scales = _usable(np.abs(rows).max(axis=1) / 127)
    return _round(rows, scales, 8).astype(np.int8), scales


def _to_int4(rows: Floats) -> tuple[NDArray[np.uint8], Floats]:
    """Two levels a byte, the first in the low half. Each block takes its closest step."""
    blocks = rows.reshape(-1, INT4_BLOCK)
    covering = np.maximum(blocks.max(axis=1) / 7, blocks.min(axis=1) / -8)
    candidates = np.stack([_usable(covering * share) for share in _INT4_STEP_SHARES])
    misses = (_round(blocks, step, 4) * step[:, None] - blocks for step in candidates)
    errors = [np.einsum("ij,ij->i", miss, miss) for miss in misses]
    scales = np.choose(np.argmin(errors, axis=0), candidates)
    levels = _round(blocks, scales, 4).astype(np.int8).view(np.uint8).reshape(len(rows), -1)
    packed = (levels[:, 0::2] & 15 | levels[:, 1::2] << 4).astype(np.uint8)
    return packed, scales.reshape(len(rows), -1)


def _round(rows: Floats, scales: Floats, bits: int) -> Floats:
    limit = 1 << (bits - 1)
    levels: Floats = np.rint(rows / scales[:, None].astype(np.float32))
    return np.clip(levels, -limit, limit - 1, out=levels)


def _usable(scales: Floats) -> Floats:
    """Positive even for a row of zeros, and never denormal."""
    usable: Floats = np.maximum(scales, _HALF.smallest_normal).astype(np.float16)
    return usable


def _half(values: Floats, matrix: Matrix) -> NDArray[np.float16]:
    if np.abs(values).max() > _HALF.max:
        raise ExportError(
            f"'{matrix.name}' holds a weight that overflows float16; export for the cpu device"
        )
    return values.astype(np.float16)
