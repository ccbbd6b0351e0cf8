"""Trains Medusa heads that share one trimmed output matrix."""

from pathlib import Path

import torch

from draftline_export.heads.medusa import describe_medusa
from draftline_export.training.compute import Array
from draftline_export.training.corpus import Batch
from draftline_export.training.lowering import TorchLowering
from draftline_export.training.methods.base import Materials, cross_entropy
from draftline_export.training.methods.head import HeadMethod

_HEADS = 3
_LAYERS = 2
_DECAY = 0.7
_MIXER = "mixer"


class MedusaMethod(HeadMethod):
    """The output matrix is the target's times a learned square one. That generalizes to rare
    tokens, as a free matrix would not, and undoes the offset that SiLU's residuals must add."""

    def __init__(self, materials: Materials) -> None:
        super().__init__(materials)
        heads = min(_HEADS, materials.target.max_draft)
        self.config |= {"medusa_num_heads": heads, "medusa_num_layers": _LAYERS, "version": "2"}
        names = [f"{i}.{j}.linear.weight" for i in range(heads) for j in range(_LAYERS)]
        (self._head,) = describe_medusa(self.setting(*names))
        self.initialize(self._head)
        self.add(_MIXER, 0.1 * torch.eye(self.hidden))

    def loss(self, batch: Batch) -> Array:
        ops = TorchLowering(self.weights, self.materials.compute.dtype)
        texts, places = batch.labelled.nonzero(as_tuple=True)
        states = self.final_states(batch)[texts, places]
        labelled = torch.nn.functional.pad(batch.labelled, (0, self._head.depth))
        total = 0
        for index, hidden in enumerate(self._head.hidden_states(ops, states)):
            known = labelled[texts, places + index + 1]
            mixed = hidden[known].to(ops.dtype) @ self.weights[_MIXER].to(ops.dtype)
            at = (texts[known], places[known] + index + 1)
            total += (
                _DECAY**index * cross_entropy(*self.compare(self._head, mixed, batch, at)).sum()
            )
        return total / len(texts)

    def save(self, folder: Path) -> None:
        output = self.weights[self._head.head.name].float() @ self.weights[_MIXER].T
        self.write(folder, self._head, {"lm_head.weight": output}, "medusa_lm_head.safetensors")
