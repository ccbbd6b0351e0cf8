"""Measures how strongly each input of each matrix is driven, for the int4 quantizer."""

from functools import cached_property
from pathlib import Path

import numpy as np

from draftline.arrays import Floats
from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.checkpoints.text import TextFiles
from draftline_export.lowerings.eager import EagerLowering
from draftline_export.models.layers import Architecture, Norm

_TEXT = Path(__file__).with_name("calibration.txt")
# An input that this short text happens to leave idle must still count.
_FLOOR = 0.1


class Importance:
    """The mean square of each of a matrix's inputs, over the median one's. The first call runs
    the model on a short text of mixed kinds."""

    def __init__(self, model: Architecture, checkpoint: Checkpoint, text: TextFiles) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._text = text

    def __call__(self, matrix: Matrix) -> Floats:
        return self._by_name[matrix.name]

    @cached_property
    def _by_name(self) -> dict[str, Floats]:
        ids = self._text.tokenizer.encode(_TEXT.read_text(encoding="utf-8")).ids
        known = [token for token in ids if token < self._model.embedding.outputs]
        recorder = _Recorder(self._checkpoint, known[: self._model.max_positions])
        self._model.logits(recorder)
        return recorder.importance


class _Recorder(EagerLowering):
    def __init__(self, checkpoint: Checkpoint, tokens: list[int]) -> None:
        super().__init__(checkpoint, tokens)
        self.importance: dict[str, Floats] = {}

    def linear(
        self, x: Floats, matrix: Matrix, *, norm: Norm | None = None, residual: Floats | None = None
    ) -> Floats:
        x = self.normalize(x, norm)
        squares = np.square(x).mean(axis=0)
        self.importance[matrix.name] = squares / (np.median(squares) + 1e-12) + _FLOOR
        return super().linear(x, matrix, residual=residual)

    def wanted_rows(self, x: Floats) -> Floats:
        return x[-1:]
