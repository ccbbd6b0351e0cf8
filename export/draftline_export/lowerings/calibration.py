"""Measures what each matrix's inputs are like, for the int4 quantizers."""

import logging
from functools import cached_property
from itertools import cycle
from pathlib import Path

import ml_dtypes
import numpy as np

from draftline.arrays import Floats
from draftline.errors import DraftlineError
from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.checkpoints.text import TextFiles
from draftline_export.lowerings.eager import EagerLowering
from draftline_export.models.layers import Activation, Norm
from draftline_export.models.network import Architecture
from draftline_export.weights.uneven import Inputs

_TURNS = Path(__file__).with_name("calibration.txt")
# An input that this short text happens to leave idle must still count.
_FLOOR = 0.1
_DIRECTIONS = 256

logger = logging.getLogger("draftline")


class Calibration:
    """The first call runs the model on a short conversation of mixed kinds."""

    def __init__(self, model: Architecture, checkpoint: Checkpoint, text: TextFiles) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._text = text

    def __call__(self, matrix: Matrix) -> Inputs | None:
        return self._by_name.get(matrix.name)

    @cached_property
    def _by_name(self) -> dict[str, Inputs]:
        known = [token for token in self._tokens() if token < self._model.embedding.outputs]
        recorder = _Recorder(self._checkpoint, known[: self._model.max_positions], self._model.head)
        self._model.logits(recorder)
        return recorder.inputs

    def _tokens(self) -> list[int]:
        """In the model's own template, whose tokens drive it unlike any others."""
        turns, tokenizer = (
            _TURNS.read_text(encoding="utf-8").split("\n----\n"),
            self._text.tokenizer,
        )
        if template := self._text.template:
            roles = zip(cycle(("user", "assistant")), turns)
            try:
                chat = template.render([{"role": role, "content": text} for role, text in roles])
                return list(tokenizer.encode(chat, add_special_tokens=False).ids)
            except DraftlineError as error:
                logger.warning("int4 is calibrated on plain text, because %s", error)
        return list(tokenizer.encode("\n\n".join(turns)).ids)


class _Recorder(EagerLowering):
    def __init__(self, checkpoint: Checkpoint, tokens: list[int], head: Matrix) -> None:
        super().__init__(checkpoint, tokens)
        self._head = head
        self.inputs: dict[str, Inputs] = {}

    def linear(
        self, x: Floats, matrix: Matrix, *, norm: Norm | None = None, residual: Floats | None = None
    ) -> Floats:
        x = self.normalize(x, norm)
        self.inputs[matrix.name] = _summarize(x)
        return super().linear(x[-1:] if matrix is self._head else x, matrix, residual=residual)

    def experts(
        self, x: Floats, matrix: Matrix, routes: Floats, activation: Activation | None = None
    ) -> Floats:
        if x.shape[1] == matrix.inputs:  # the text is too short to tell about each expert's own
            self.inputs[matrix.name] = _summarize(x)
        return super().experts(x, matrix, routes, activation)


def _summarize(x: Floats) -> Inputs:
    """In units of the median input. The first token's can be thousands of times larger."""
    squares = np.square(x[len(x) > 1 :]).mean(axis=0)
    unit = np.median(squares) + 1e-12
    importance = squares / unit + _FLOOR
    scaled = x / np.sqrt(len(x) * unit * importance, dtype=np.float64)
    mixes = np.linalg.eigh(scaled @ scaled.T)[1][:, -_DIRECTIONS:]
    directions = scaled.T @ mixes * np.sqrt(importance)[:, None]
    return Inputs(importance, directions.astype(ml_dtypes.bfloat16))
