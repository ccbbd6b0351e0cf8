"""Trains an MTP module on the target's states, and then on its own outputs, as it will draft."""

from pathlib import Path

import torch
from torch.nn import functional

from draftline_export.models.heads.recurrent import MTP_PREFIX, describe_mimo_mtp
from draftline_export.training.compute import Array
from draftline_export.training.corpus import Batch
from draftline_export.training.methods.base import Materials, cross_entropy
from draftline_export.training.methods.head import HeadMethod
from draftline_export.training.operators import TorchOperators

_STEPS = 2
_DECAY = 0.6
_STATE_WEIGHT = 3.0


class MtpMethod(HeadMethod):
    def __init__(self, materials: Materials) -> None:
        super().__init__(materials)
        self.config |= self.layer_config(1) | {
            "model_type": "mimo",
            "normalized_hidden_state": True,
        }
        (self._head,) = describe_mimo_mtp(self.setting(f"{MTP_PREFIX}.input_proj.weight"))
        self.initialize(self._head)
        self.add(self._head.final_norm.weight.name, self.target_gain())
        self.add(self._head.projection.name, self.fit_next_state(self._projected))

    def loss(self, batch: Batch) -> Array:
        """Row p reads token p + 1. In later steps, its state is the last step's of row p - 1."""
        head, states = self._head, self.final_states(batch)
        following = Batch(*(record[:, 1:] for record in batch))
        positions, at = following.positions, following.labelled
        keys: list[Array] = []
        values: list[Array] = []

        def memory(layer: int, new_keys: Array, new_values: Array) -> tuple[Array, Array]:
            keys.append(new_keys)
            values.append(new_values)
            return torch.cat(keys, 2), torch.cat(values, 2)

        distance = positions[:, :, None] - positions[:, None]
        inputs, total = (states[:, :-1], torch.zeros_like(states[:, 1:])), 0
        for step in range(_STEPS):
            visible = torch.cat(
                [distance >= step, *(distance == d for d in reversed(range(step)))], 2
            )
            dtype = self.materials.compute.dtype
            ops = TorchOperators(
                self.weights, dtype, following.tokens, positions, visible, memory=memory
            )
            final, state = head.step(ops, *inputs)
            expected = ops.normalize(states[:, 1:][at], head.target_norm)
            error = functional.mse_loss(final[at], expected) / expected.square().mean()
            entropy = cross_entropy(*self.compare(head, final[at], following, at)).mean()
            total += _DECAY**step * (entropy + _STATE_WEIGHT * error)
            inputs = (torch.zeros_like(state), functional.pad(state[:, :-1], (0, 0, 1, 0)))
        return total

    def _projected(self, batch: Batch) -> Array:
        """What the projection reads, while the module's own gains are 1."""
        head, ops = self._head, TorchOperators(self.weights, self.materials.compute.dtype)
        states = ops.normalize(self.final_states(batch)[:, :-1], head.target_norm)
        tokens = self.weights[head.embedding.name][batch.tokens[:, 1:]]
        return torch.cat([self.normalize(states), self.normalize(tokens)], -1)

    def save(self, folder: Path) -> None:
        self.write(folder, self._head, {})
