"""What training any head takes: a draft vocabulary, fresh weights, and a checkpoint at the end."""

import json
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.shards import SINGLE_FILE
from draftline_export.models.heads import pairing
from draftline_export.models.heads.base import OFFSETS, Borrowed, Head, Setting
from draftline_export.training.compute import Array
from draftline_export.training.corpus import Batch, recorded_taps
from draftline_export.training.methods.base import LABEL_TEMPERATURE, Materials, compare
from draftline_export.training.parameters import place, stacks, unstack

# A small text can teach only its common tokens, and each one more makes every draft slower.
_TEXT_PER_TOKEN = 32
_VOCABULARY_RANGE = (8192, 32768)
_VOCABULARY_STEP = 128
_FITTED_BATCHES = 32
_RIDGE = 0.01


class HeadMethod:
    writing_share = 0.65
    batch_tokens = 1024
    matrix_rate = 2e-3
    vector_rate = 3e-3

    def __init__(self, materials: Materials) -> None:
        self.materials = materials
        self.target = materials.target.architecture
        self.hidden = self.target.embedding.inputs
        self.weights: dict[str, Array] = {}
        self.config: dict[str, Any] = {
            "base_model_name_or_path": materials.target.job.source.name,
            pairing.FINGERPRINT_KEY: pairing.fingerprint(self.target, materials.target.checkpoint),
            "hidden_size": self.hidden,
            "vocab_size": self.target.head.outputs,
        }
        self.vocabulary = self._choose_vocabulary()
        places = torch.full((self.target.head.outputs,), -1)
        places[self.vocabulary] = torch.arange(len(self.vocabulary))
        self._places = places.to(materials.compute.device)

    @property
    def trained(self) -> dict[str, Array]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def layer_config(self, layers: int) -> dict[str, Any]:
        """Layers as wide as the target's, with keys and values for every attention head."""
        attention = self.target.attentions[0]
        return {
            "num_hidden_layers": layers,
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.heads,
            "head_dim": attention.head_dim,
            "intermediate_size": self.target.blocks[0].dense.down.inputs,
            "max_position_embeddings": self.target.max_positions,
            "rope_theta": 10000.0,
        }

    def setting(self, *names: str) -> Setting:
        """`names` are the tensors whose presence decides what the head is."""
        target, shapes = self.materials.target, {OFFSETS: (len(self.vocabulary),)}
        config = Config(self.config, "the new head")
        return Setting(
            config, shapes | dict.fromkeys(names, ()), self.target, None, target.max_draft
        )

    def initialize(self, head: Head) -> None:
        """Random matrices, and blocks that add nothing yet. What it borrows stays frozen."""
        checkpoint, gains = self.materials.target.checkpoint, {n.weight.name for n in head.norms}
        silent = {m.name for block in head.blocks for m in (block.mixer.output, block.dense.down)}
        for name, parts in stacks(head):
            part, shape = parts[0], (sum(p.shape[0] for p in parts), *parts[0].shape[1:])
            if isinstance(part, Borrowed):
                weight = torch.from_numpy(checkpoint.read(part.whole))
                weight = weight[self.vocabulary] if part.trimmed else weight
                self.weights[name] = place(weight, self.materials.compute, trained=False)
            elif len(shape) == 1 or name in silent:
                self.add(name, torch.full(shape, float(name in gains)))
            else:
                self.add(name, torch.randn(shape) * shape[1] ** -0.5)

    def add(self, name: str, weight: Array) -> None:
        self.weights[name] = place(
            weight.detach().contiguous().clone(), self.materials.compute, trained=True
        )

    def target_gain(self) -> Array:
        norm = self.target.final_norm
        return torch.from_numpy(self.materials.target.checkpoint.read(norm.weight)) + norm.offset

    def final_states(self, batch: Batch) -> Array:
        return batch.states[..., -self.hidden :].float()

    @property
    def taps(self) -> list[int]:
        return recorded_taps(self.target)

    def linear(self, x: Array, name: str) -> Array:
        dtype = self.materials.compute.dtype
        return torch.nn.functional.linear(x.to(dtype), self.weights[name].to(dtype)).float()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def fit_next_state(self, inputs: Callable[[Batch], Array]) -> Array:
        """The least-squares matrix from `inputs`, which has a row for each token but the last,
        to the next token's normalized state. Alone, it already drafts better than a bigram."""
        moments = products = rows = 0
        batches = self.materials.corpus.batches(self.batch_tokens, self.materials.compute.device, 0)
        for batch in islice(batches, _FITTED_BATCHES):
            at = batch.labelled[:, 1:]
            x, y = inputs(batch)[at], self.normalize(self.final_states(batch)[:, 1:][at])
            moments, products, rows = moments + x.T @ x, products + x.T @ y, rows + len(x)
        ridge = _RIDGE * rows * torch.eye(x.shape[1], device=x.device)
        return torch.linalg.solve(moments + ridge, products).T.contiguous()

    def state_error(self, predicted: Array, batch: Batch, at: Any) -> Array:
        """By row. The target's state teaches far more than its likeliest tokens do."""
        return (predicted - self.normalize(self.final_states(batch)[at])).square().mean(-1)

    def normalize(self, x: Array) -> Array:
        return torch.nn.functional.rms_norm(x.float(), x.shape[-1:])

    def compare(
        self,
        head: Head,
        hidden: Array,
        batch: Batch,
        at: Any,
        temperature: float = LABEL_TEMPERATURE,
    ) -> tuple[Array, Array]:
        """Against the labels of the batch's positions `at`."""
        places, output = self._places[batch.ids[at]], self.weights[head.head.name]
        return compare(hidden, output, places, batch.logprobs[at], temperature)

    def write(
        self, folder: Path, head: Head, changed: Mapping[str, Array], file: str = SINGLE_FILE
    ) -> None:
        """`changed` are tensors that were trained in another form."""
        tensors = unstack(head, self.trained) | dict(changed)
        tensors = {
            name: t.detach().float().cpu().contiguous().clone() for name, t in tensors.items()
        }
        tensors[OFFSETS] = self.vocabulary - torch.arange(len(self.vocabulary))
        save_file(tensors, folder / file)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")

    def _choose_vocabulary(self) -> Array:
        """The tokens that the target gave most probability. Among the rest, low ids are common."""
        corpus, vocab_size = self.materials.corpus, self.target.head.outputs
        mass = torch.zeros(vocab_size)
        for answer in corpus.answers:
            written = slice(answer.prompt_length - 1, None)
            chances = answer.logprobs[written].float().exp()
            mass += torch.bincount(answer.ids[written].flatten(), chances.flatten(), vocab_size)
        least, most = _VOCABULARY_RANGE
        size = min(max(corpus.written_tokens // _TEXT_PER_TOKEN, least), most)
        size -= size % _VOCABULARY_STEP
        return mass.argsort(descending=True, stable=True)[:size].sort().values
