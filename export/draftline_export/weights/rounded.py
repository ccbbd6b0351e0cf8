"""A checkpoint as it is once its matrices are quantized."""

from collections.abc import Iterator

from draftline.arrays import Floats
from draftline_export.checkpoints.checkpoint import TensorReader
from draftline_export.checkpoints.tensors import SourceMatrix, Tensor
from draftline_export.weights.store import WeightStore

_PIECE_VALUES = 1 << 22


class RoundedCheckpoint(TensorReader):
    """The embedding's lookups stay exact. They are in 8 bits at least, which changes little."""

    def __init__(self, checkpoint: TensorReader, weights: WeightStore) -> None:
        self._checkpoint = checkpoint
        self._weights = weights

    def stored_pieces(self, tensor: Tensor) -> Iterator[Floats]:
        return self._checkpoint.pieces(tensor)

    def matrix_pieces(self, matrix: SourceMatrix) -> Iterator[Floats]:
        if not (stored := self._weights.rounded.get(matrix.name)):
            yield from self._checkpoint.matrix_pieces(matrix)
            return
        step = max(1, _PIECE_VALUES // matrix.inputs)
        for first in range(0, matrix.rows, step):
            codes, scales = (part.numpy()[first : first + step] for part in stored[1:])
            yield stored.format.dequantize(codes, scales, matrix.inputs)
            del codes, scales
            stored.codes.release()  # or the whole file would become resident
        stored.scales.release()
