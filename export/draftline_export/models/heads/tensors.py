"""Reads a head's tensors, some of which are the target's."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from draftline.arrays import Floats, Ids
from draftline.errors import ExportError
from draftline_export.checkpoints.checkpoint import Checkpoint, TensorReader
from draftline_export.checkpoints.tensors import Tensor
from draftline_export.models.heads.base import OFFSETS, Borrowed, Columns

# The inverse of the offsets, rotation tables, Medusa's heads beyond max_draft, and, in a
# checkpoint that holds a whole model, everything but the first MTP module.
_SPARE = re.compile(
    r"d2t|t2d|.*rotary_emb.*|(medusa_head\.)?\d+\..*|lm_head.*|model\.(?!mtp_layers\.0\.).*"
)


class HeadTensors(TensorReader):
    def __init__(self, name: str, own: Checkpoint, target: Checkpoint, vocab_size: int) -> None:
        self._name = name
        self._own = own
        self._target = target
        self.vocabulary = self._read_vocabulary(vocab_size)
        """The token of each logit, where they are not all the target's in order."""

    def check_holds(self, tensors: Sequence[Tensor]) -> None:
        own = [t.whole if isinstance(t, Columns) else t for t in tensors]
        own = [tensor for tensor in own if not isinstance(tensor, Borrowed)]
        shapes = self._own.shapes
        for tensor in own:
            if shapes.get(tensor.name, tensor.shape) != tensor.shape:
                raise ExportError(
                    f"{self._name} was made for another target, or disagrees with its config.json: "
                    f"'{tensor.name}' has shape {shapes[tensor.name]}, not {tensor.shape}"
                )
            self._own.locate(tensor)
        for name in sorted(shapes.keys() - {tensor.name for tensor in own}):
            if not _SPARE.fullmatch(name):
                raise ExportError(
                    f"{self._name} holds '{name}', which belongs to a variant that is not supported"
                )

    def pieces(self, tensor: Tensor) -> Iterator[Floats]:
        if isinstance(tensor, Columns):
            yield self._own.read(tensor.whole)[:, tensor.start : tensor.start + tensor.shape[1]]
        elif not isinstance(tensor, Borrowed):
            yield from self._own.pieces(tensor)
        elif tensor.trimmed and self.vocabulary is not None:
            yield self._target.rows(self.vocabulary, tensor.whole)
        else:
            yield from self._target.pieces(tensor.whole)

    def _read_vocabulary(self, vocab_size: int) -> Ids | None:
        if OFFSETS not in self._own.shapes:
            return None
        offsets = self._own.read_ids(OFFSETS)
        ids = offsets + np.arange(len(offsets))
        if not (len(ids) and ids.min() >= 0 and ids.max() < vocab_size):
            raise ExportError(
                f"{self._name} was made for another target: its draft vocabulary names tokens "
                f"outside the target's {vocab_size}"
            )
        if len(np.unique(ids)) < len(ids):
            raise ExportError(f"{self._name}: '{OFFSETS}' names a token twice")
        return ids if len(ids) < vocab_size or offsets.any() else None
