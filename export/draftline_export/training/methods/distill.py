"""Tunes the bundle's draft model toward the target's distribution, on the target's own answers."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from draftline.errors import TrainingError
from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.checkpoints.shards import INDEX, SINGLE_FILE
from draftline_export.checkpoints.sources import SMALL_FILES
from draftline_export.models.families import describe
from draftline_export.training.compute import Array, Compute
from draftline_export.training.corpus import Batch
from draftline_export.training.methods.base import (
    LABEL_TEMPERATURE,
    Materials,
    compare,
    cross_entropy,
)
from draftline_export.training.operators import TorchOperators, factor_names
from draftline_export.training.parameters import load_weights, place, stacks, unstack

_RANK = 32


class DistillMethod:
    """It trains the gains, the biases, and a low-rank change to each layer's matrices (LoRA). The
    embedding and the output matrix stay frozen: few of their rows occur in the text."""

    writing_share = 0.5
    batch_tokens = 384
    matrix_rate = 1.2e-3
    vector_rate = 3e-4

    def __init__(self, materials: Materials) -> None:
        if materials.draft is None:
            raise TrainingError("distill needs a bundle that was exported with --draft")
        self._source, self._dtype = materials.draft, materials.compute.dtype
        self._model = model = describe(self._source, materials.target.job.max_context)
        self._checkpoint = Checkpoint(self._source)
        vectors = {name for name, parts in stacks(model) if len(parts[0].shape) == 1}
        self._weights = load_weights(model, self._checkpoint, materials.compute, vectors)
        for matrix in (matrix for block in model.blocks for matrix in block.matrices):
            down = torch.randn(_RANK, matrix.inputs) * matrix.inputs**-0.5
            factors = (down, torch.zeros(matrix.outputs, _RANK))
            for name, factor in zip(factor_names(matrix.name), factors, strict=True):
                self._weights[name] = place(factor, materials.compute, trained=True)
        self.trained = {name: w for name, w in self._weights.items() if w.requires_grad}

    def loss(self, batch: Batch) -> Array:
        model, at = self._model, batch.labelled
        # A target's table can be padded further than its draft's.
        tokens = torch.where(batch.tokens < model.embedding.outputs, batch.tokens, 0)
        places = torch.where(batch.ids < model.head.outputs, batch.ids, -1)[at].long()
        ops = TorchOperators(self._weights, self._dtype, tokens, batch.positions, batch.causal)
        hidden = ops.normalize(model.final_states(ops)[at], model.final_norm)
        output = self._weights[model.head.name]
        labels = (places, batch.logprobs[at], LABEL_TEMPERATURE)
        return cross_entropy(*compare(hidden, output, *labels)).mean()

    def save(self, folder: Path) -> None:
        trained = {name: weight.detach().cpu() for name, weight in self.trained.items()}
        weights = load_weights(self._model, self._checkpoint, Compute("cpu", torch.float32))
        for name, weight in weights.items():
            down, up = factor_names(name)
            if up in trained:
                weight.addmm_(trained[up], trained[down])
        tensors = {n: t.clone() for n, t in unstack(self._model, weights | trained).items()}
        save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
        for name in SMALL_FILES:
            if name != INDEX and (self._source.folder / name).is_file():
                shutil.copyfile(self._source.folder / name, folder / name)
