"""The Muon optimizer: each matrix steps along its momentum, with the singular values evened out.

torch's own always multiplies in bfloat16, which is ten times slower on a CPU that lacks it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from draftline_export.training.compute import Array

_MOMENTUM = 0.9
_ITERATIONS = 5
# Keller Jordan's Newton-Schulz polynomial, which takes every singular value to roughly 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
# Adam's steps have about this RMS, so the two take like learning rates.
_STEP_RMS = 0.2


class Muon(torch.optim.Optimizer):  # type: ignore[misc]
    def __init__(self, matrices: Sequence[Array], dtype: Any) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._dtype = dtype

    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            ahead = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
            rate = group["lr"] * _STEP_RMS * max(matrix.shape) ** 0.5
            matrix.data.sub_(orthogonalize(ahead.to(self._dtype)), alpha=rate)


def orthogonalize(x: Array) -> Array:
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T).T
    x = x / x.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR
        )
    return x
