"""Trains Medusa heads that share one trimmed output matrix."""

from pathlib import Path

import torch

from draftline_export.models.heads.medusa import describe_medusa
from draftline_export.training.compute import Array
from draftline_export.training.corpus import Batch
from draftline_export.training.methods.base import Materials, cross_entropy
from draftline_export.training.methods.head import HeadMethod
from draftline_export.training.operators import TorchOperators

_HEADS = 3
_LAYERS = 3
_FIRST_SCALE = 0.2
_THINNING = 3
_STATE_WEIGHT = 3.0
_MIXER = "mixer"


class MedusaMethod(HeadMethod):
    """The output matrix is the target's times a learned square one. That generalizes to rare
    tokens, as a free matrix would not, and undoes the offset that SiLU's residuals must add."""

    matrix_rate = 4e-3

    def __init__(self, materials: Materials) -> None:
        super().__init__(materials)
        heads = min(_HEADS, materials.target.max_draft)
        self.config |= {"medusa_num_heads": heads, "medusa_num_layers": _LAYERS, "version": "2"}
        names = [f"{i}.{j}.linear.weight" for i in range(heads) for j in range(_LAYERS)]
        (self._head,) = describe_medusa(self.setting(*names))
        self.initialize(self._head)
        for layer in (layer for layers in self._head.layers for layer in layers):
            self.weights[layer.name].data *= _FIRST_SCALE
        self._ops = TorchOperators(self.weights, materials.compute.dtype)
        self._gain = self.target_gain().to(materials.compute.device)
        self.add(_MIXER, self.fit_next_state(self._first_outputs))

    def loss(self, batch: Batch) -> Array:
        texts, places = batch.labelled.nonzero(as_tuple=True)
        states = self.final_states(batch)[texts, places]
        labelled = torch.nn.functional.pad(batch.labelled, (0, self._head.depth))
        total = 0
        for index, hidden in enumerate(self._head.hidden_states(self._ops, states)):
            # A later head wins few tokens, so it gets fewer rows of the costly output matrix.
            rows = labelled[texts, places + index + 1].nonzero()[:: _THINNING**index, 0]
            at = (texts[rows], places[rows] + index + 1)
            state = self.linear(hidden[rows], _MIXER)
            entropy = cross_entropy(*self.compare(self._head, state * self._gain, batch, at))
            total += (entropy + _STATE_WEIGHT * self.state_error(state, batch, at)).sum()
        return total / len(texts)

    def save(self, folder: Path) -> None:
        output = self.weights[self._head.head.name].float() * self._gain @ self.weights[_MIXER]
        self.write(folder, self._head, {"lm_head.weight": output}, "medusa_lm_head.safetensors")

    def _first_outputs(self, batch: Batch) -> Array:
        return self._head.hidden_states(self._ops, self.final_states(batch)[:, :-1])[0]
