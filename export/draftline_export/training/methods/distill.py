"""Tunes the bundle's draft model toward the target's distribution, on the target's own answers."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from draftline.errors import TrainingError
from draftline_export.checkpoint import Checkpoint
from draftline_export.families import describe
from draftline_export.shards import INDEX, SINGLE_FILE
from draftline_export.sources import SMALL_FILES
from draftline_export.training.compute import Array
from draftline_export.training.corpus import Batch
from draftline_export.training.lowering import TorchLowering
from draftline_export.training.methods.base import (
    LABEL_TEMPERATURE,
    Materials,
    compare,
    cross_entropy,
)
from draftline_export.training.parameters import load_weights, stacks, unstack


class DistillMethod:
    """The embedding and the output matrix stay frozen: few of their rows occur in the text."""

    writing_share = 0.5
    batch_tokens = 1024
    matrix_rate = 3e-4
    vector_rate = 3e-4

    def __init__(self, materials: Materials) -> None:
        if materials.draft is None:
            raise TrainingError("distill needs a bundle that was exported with --draft")
        self._source, self._dtype = materials.draft, materials.compute.dtype
        self._model = model = describe(self._source, materials.target.job.max_context)
        self._checkpoint = Checkpoint(self._source)
        self._tables = {model.embedding, model.head}
        trained = {name for name, _ in stacks(model)} - {table.name for table in self._tables}
        self._weights = load_weights(model, self._checkpoint, materials.compute, trained)
        self.trained = {name: w for name, w in self._weights.items() if name in trained}

    def loss(self, batch: Batch) -> Array:
        model, at = self._model, batch.labelled
        # A target's table can be padded further than its draft's.
        tokens = torch.where(batch.tokens < model.embedding.outputs, batch.tokens, 0)
        places = torch.where(batch.ids < model.head.outputs, batch.ids, -1)[at].long()
        ops = TorchLowering(self._weights, self._dtype, tokens, batch.positions, batch.causal)
        hidden = ops.normalize(model.final_states(ops)[at], model.final_norm)
        output = self._weights[model.head.name]
        labels = (places, batch.logprobs[at], LABEL_TEMPERATURE)
        return cross_entropy(*compare(hidden, output, *labels)).mean()

    def save(self, folder: Path) -> None:
        tensors = {
            n: t.detach().cpu().clone() for n, t in unstack(self._model, self.trained).items()
        }
        for part in (part for table in self._tables for part in table.parts):
            tensors[part.name] = torch.from_numpy(self._checkpoint.read(part))
        save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
        for name in SMALL_FILES:
            if name != INDEX and (self._source.folder / name).is_file():
                shutil.copyfile(self._source.folder / name, folder / name)
