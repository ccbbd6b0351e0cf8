"""A checkpoint as it is once its matrices are quantized."""

from collections.abc import Iterator

import numpy as np

from draftline.arrays import Floats
from draftline_export.checkpoints.checkpoint import TensorReader
from draftline_export.checkpoints.tensors import Matrix, Tensor
from draftline_export.weights.store import Weights
from draftline_export.weights.uneven import LEVELS

_PIECE_VALUES = 1 << 22


class RoundedCheckpoint(TensorReader):
    """The embedding's lookups stay exact. They are in 8 bits at least, which changes little."""

    def __init__(self, checkpoint: TensorReader, weights: Weights) -> None:
        self._checkpoint = checkpoint
        self._weights = weights

    def stored_pieces(self, tensor: Tensor) -> Iterator[Floats]:
        return self._checkpoint.pieces(tensor)

    def matrix_pieces(self, matrix: Matrix) -> Iterator[Floats]:
        if not (stored := self._weights.rounded.get(matrix)):
            yield from self._checkpoint.matrix_pieces(matrix)
            return
        scheme, step = stored.scheme, max(1, _PIECE_VALUES // matrix.inputs)
        for first in range(0, matrix.rows, step):
            levels = stored.levels.numpy()[first : first + step]
            if scheme.bits == 4:
                levels = np.stack([levels & 15, levels >> 4], axis=-1).reshape(
                    *levels.shape[:2], -1
                )
            if scheme.for_tensorrt:
                levels = levels ^ scheme.zero_point
            scales = stored.scales.numpy()[first : first + step, :, None]
            piece = scales * (
                LEVELS[levels] if scheme.uneven else levels.astype(np.float32) - scheme.zero_point
            )
            yield piece.reshape(len(piece), -1)[:, : matrix.inputs]
            del levels, scales
            stored.levels.release()  # or the whole file would become resident
        stored.scales.release()
