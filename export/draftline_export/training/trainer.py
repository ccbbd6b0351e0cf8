"""Takes a method's optimization steps."""

from typing import Any

import torch

from draftline.errors import TrainingError
from draftline_export.training.compute import Compute
from draftline_export.training.corpus import Batch
from draftline_export.training.methods.base import Method
from draftline_export.training.muon import Muon

_WARM_UP_STEPS = 10
_LARGEST_GRADIENT = 1.0


class Trainer:
    def __init__(self, method: Method, compute: Compute) -> None:
        self._method = method
        self._weights = list(method.trained.values())
        matrices, vectors = ([w for w in self._weights if w.dim() == n] for n in (2, 1))
        self._optimizers = {
            Muon(matrices, compute.dtype): method.matrix_rate,
            torch.optim.Adam(vectors, betas=(0.9, 0.98)): method.vector_rate,
        }
        self.losses: list[float] = []

    def step(self, batch: Batch, time_left: float) -> None:
        """The learning rate falls with `time_left`, the share of the training that remains."""
        loss = self._method.loss(batch)
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self._weights, _LARGEST_GRADIENT).isfinite():
            raise TrainingError(f"training diverged at step {len(self.losses) + 1}")
        share = min(1, (len(self.losses) + 1) / _WARM_UP_STEPS) * time_left
        for optimizer, rate in self._optimizers.items():
            optimizer.param_groups[0]["lr"] = rate * share
            optimizer.step()
            optimizer.zero_grad()
        self.losses.append(loss.item())

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {
            "weights": dict(self._method.trained),
            "optimizers": optimizers,
            "losses": self.losses,
        }

    def restore(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, weight in self._method.trained.items():
                weight.copy_(state["weights"][name])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.losses = state["losses"]
