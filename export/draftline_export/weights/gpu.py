"""Matrices in float16, and in the integer forms that TensorRT's DequantizeLinear takes.

TensorRT wants no zero point and positive scales: one a row in int8, and one a block in int4.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.program.operands import Matrix
from draftline_export.weights.store import StoredMatrix, WeightStore, check_fits_half


def half_matrix(weights: WeightStore, matrix: Matrix) -> ir.ExternalTensor:
    """[outputs, inputs]"""
    return weights.store(matrix.name, lambda: (_half(p, matrix) for p in weights.pieces(matrix)))


def half_scales(weights: WeightStore, matrix: Matrix) -> ir.ExternalTensor:
    """The scales of `weights.quantized(matrix)`."""
    scales = weights.quantized(matrix).scales

    def convert() -> Iterator[NDArray[np.float16]]:
        yield _half(scales.numpy(), matrix)
        scales.release()

    return weights.store(f"{scales.name}.half", convert)


def tensorrt_matrix(weights: WeightStore, matrix: Matrix) -> StoredMatrix:
    """With the types and shapes that DequantizeLinear reads."""
    stored = weights.quantized(matrix, for_tensorrt=True)
    shape = (matrix.outputs, matrix.inputs)
    if stored.format.bits == 4:
        return stored._replace(codes=_viewed(stored.codes, ir.DataType.INT4, shape))
    scales = _viewed(stored.scales, ir.DataType.FLOAT16, shape[:1])
    return stored._replace(codes=_viewed(stored.codes, ir.DataType.INT8, shape), scales=scales)


def _viewed(
    tensor: ir.ExternalTensor, dtype: ir.DataType, shape: tuple[int, ...]
) -> ir.ExternalTensor:
    place = (tensor.location, tensor.offset, tensor.length)
    return ir.ExternalTensor(
        *place, dtype, shape=ir.Shape(shape), name=str(tensor.name), base_dir=tensor.base_dir
    )


def _half(values: Floats, matrix: Matrix) -> NDArray[np.float16]:
    check_fits_half(values, matrix)
    return values.astype(np.float16)
