"""Symmetric block quantization, in the layout of ONNX Runtime's MatMulNBits."""

from collections.abc import Callable, Iterable

import numpy as np

from draftline.arrays import Floats
from draftline.program.formats import INT4, INT8, UNEVEN4, Codes, WeightFormat

# What a block's largest weight may map to. Past 8 it is clipped, for a finer step on the rest.
_INT4_PEAK_LEVELS = (7.0, 7.4, 7.7, 8.0, 8.3, 8.7)
_CACHE_SIZED_VALUES = 1 << 16
_TENSORRT_BLOCK = 64


def choose_format(
    precision: str,
    inputs: int,
    *,
    sensitive: bool = False,
    calibrated: bool = False,
    for_tensorrt: bool = False,
    for_kernels: bool = False,
) -> WeightFormat:
    """Larger blocks are faster. Even levels can afford 64 only if they know which inputs matter."""
    bits = 4 if precision == "int4" and not sensitive else 8
    if for_tensorrt:  # it has blocks only in int4, and none smaller than this
        bits = 8 if inputs % _TENSORRT_BLOCK else bits
        block, half = _TENSORRT_BLOCK if bits == 4 else inputs, 1 << (bits - 1)
        twos_complement = (*range(half), *range(-half, 0))
        return WeightFormat(f"tensorrt_int{bits}", bits, block, twos_complement, "float16")
    blocks = (128, 64) if bits == 8 else (64,) if calibrated or for_kernels else ()
    block = next((block for block in blocks if inputs % block == 0), 32)
    return (INT8 if bits == 8 else UNEVEN4 if for_kernels else INT4)[block]


def quantize(
    rows: Floats, form: WeightFormat, importance: Floats | None = None
) -> tuple[Codes, Floats]:
    """For an even format: codes [rows, blocks, bytes], and scales [rows, blocks].

    `importance` weighs the error at each input, for int4.
    """
    lowest = min(form.levels)
    padding = -rows.shape[1] % form.block
    blocks = np.pad(rows, ((0, 0), (0, padding))).reshape(-1, form.block)
    importance = np.ones(rows.shape[1], np.float32) if importance is None else importance
    by_block = np.pad(importance, (0, padding)).reshape(-1, form.block)
    levels = np.empty(blocks.shape, np.uint8)
    scales = np.empty(len(blocks), np.float32)
    rows_per_step = -(-_CACHE_SIZED_VALUES // by_block.size)
    step, emphasis = rows_per_step * len(by_block), np.tile(by_block.T, rows_per_step)
    for start in range(0, len(blocks), step):
        # Transposed, each reduction over a block runs along whole vectors.
        columns = np.ascontiguousarray(blocks[start : start + step].T)
        if form.bits == 8:
            # Rounded away from zero, so that no weight is clipped.
            scale = storable(np.abs(columns).max(axis=0) / 127, form, carry=0xFFFF)
        else:
            scale = _int4_scales(columns, emphasis[:, : columns.shape[1]], form)
        scales[start : start + step] = scale
        levels[start : start + step] = (_round(columns * inverse_of(scale), form.bits) - lowest).T
    if form.levels[0] != lowest:
        levels ^= -lowest  # to two's complement
    if form.bits == 4:
        levels = two_to_a_byte(levels)
    return levels.reshape(len(rows), -1, levels.shape[1]), scales.reshape(len(rows), -1)


def two_to_a_byte(levels: Codes) -> Codes:
    return np.ascontiguousarray(levels[..., 0::2] | levels[..., 1::2] << 4, np.uint8)


def _int4_scales(columns: Floats, importance: Floats, form: WeightFormat) -> Floats:
    high, low = columns.max(axis=0), columns.min(axis=0)
    # The levels run from -8 to 7. A scale that may be negative gives the longer side to the peak.
    if form.scale_type == "float16":  # TensorRT's, which may not be
        peak = np.minimum(low, high * np.float32(-8 / 7))
    else:
        peak = np.where(high > -low, high, low)
    tried = (peak / -level for level in _INT4_PEAK_LEVELS)
    best = best_scales(columns, importance, tried, lambda values: _round(values, 4))
    return storable(best, form, carry=0x8000)


def best_scales(
    columns: Floats,
    importance: Floats,
    tried: Iterable[Floats],
    nearest: Callable[[Floats], Floats],
) -> Floats:
    """Rounds by each `tried` scale, fits the least-squares scale to that, and keeps the closest."""
    best, best_fit = np.zeros((2, columns.shape[1]), np.float32)
    # Large weights count for more: plain least squares clips them, and ends further from the model.
    squares = np.square(columns)
    emphasis = importance * np.sqrt(squares + squares.mean(axis=0))
    for scales in tried:
        levels = nearest(columns * inverse_of(scales))
        weighted = emphasis * levels
        product = np.einsum("ij,ij->j", weighted, columns)
        scale = product / np.maximum(np.einsum("ij,ij->j", weighted, levels), 1e-30)
        fit = scale * product
        best, best_fit = np.where(fit > best_fit, scale, best), np.maximum(fit, best_fit)
    return np.asarray(best)


def inverse_of(scales: Floats) -> Floats:
    return np.asarray(np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30))


def _round(values: Floats, bits: int) -> Floats:
    np.rint(values, out=values)
    return np.clip(values, -(1 << (bits - 1)), (1 << (bits - 1)) - 1, out=values)


def storable(scales: Floats, form: WeightFormat, carry: int) -> Floats:
    """`carry` is added to the bits that bfloat16 drops, and so decides which way it rounds."""
    if form.scale_type == "float16":  # positive even for a row of zeros, and never denormal
        halves: Floats = np.maximum(scales, np.finfo(np.float16).smallest_normal).astype(np.float16)
        return halves.astype(np.float32)
    return ((scales.view(np.uint32) + np.uint32(carry)) & np.uint32(0xFFFF0000)).view(np.float32)
