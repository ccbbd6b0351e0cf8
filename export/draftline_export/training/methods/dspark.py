"""Trains a DSpark head on blocks that start at random places in each answer."""

from pathlib import Path

import torch
from torch.nn import functional

from draftline_export.heads.dspark import CONFIDENCE, MARKOV_IN, MARKOV_OUT, describe_block_head
from draftline_export.training.compute import Array
from draftline_export.training.corpus import Batch
from draftline_export.training.lowering import TorchLowering, bias_name
from draftline_export.training.methods.base import Materials, cross_entropy
from draftline_export.training.methods.head import HeadMethod

_LAYERS = 1
_BLOCK = 4
_RANK = 256
_ANCHOR_SHARE = 0.5
_DECAY_LENGTH = 4.0
_ENTROPY_WEIGHT, _DISTANCE_WEIGHT, _CONFIDENCE_WEIGHT = 1.0, 0.9, 1.0
_NEAR_FREQUENCIES = 8
_TABLE_CHUNK = 4096


class DsparkMethod(HeadMethod):
    """The Markov tables are trained as small networks over the target's own, and multiplied out
    at the end, so that what a common token teaches carries over to rare ones."""

    def __init__(self, materials: Materials) -> None:
        super().__init__(materials)
        hidden, rank = self.hidden, min(_RANK, self.hidden)
        self.config |= self.layer_config(_LAYERS) | {
            "architectures": ["Qwen3DSparkModel"],
            "model_type": "qwen3",
            "attention_bias": True,
            "num_target_layers": len(self.target.blocks),
            "target_layer_ids": [tap - 1 for tap in self.taps],
            "block_size": min(_BLOCK, materials.target.max_draft),
            "mask_token_id": min(materials.target.job.text.end_tokens, default=0),
            "markov_rank": rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        self._head = head = describe_block_head(self.setting())
        self.initialize(head)
        for name in (f"{CONFIDENCE}.from.0", f"{CONFIDENCE}.from.0.biases"):
            del self.weights[name]
        self.add(CONFIDENCE, torch.zeros(hidden + rank + 1))
        self.add(head.final_norm.weight.name, self.target_gain())
        self.add("markov.inner", torch.randn(2 * hidden, hidden) * hidden**-0.5)
        self.add("markov.in", torch.randn(rank, 2 * hidden) * hidden**-0.5)
        self.add("markov.out", torch.zeros(hidden, rank))
        self._look_at_the_last_state()
        first = materials.corpus.answers[0]
        by_tap = first.states[first.prompt_length - 1 :].float().unflatten(1, (-1, hidden))
        scales = by_tap.square().mean((0, 2)).rsqrt().repeat_interleave(hidden)
        self._state_scales = scales.to(materials.compute.device)

    def loss(self, batch: Batch) -> Array:
        head, device = self._head, batch.tokens.device
        (texts, length), offsets = batch.tokens.shape, torch.arange(head.size, device=device)
        count = max(1, int(_ANCHOR_SHARE * batch.labelled.sum() / texts))
        anchors = (torch.rand(texts, length, device=device) + batch.labelled).topk(count).indices
        places = (anchors[:, :, None] + offsets).flatten(1)
        known = functional.pad(batch.labelled, (0, head.size)).gather(1, places)
        depths = offsets.repeat(count).expand_as(places)
        at = (known.nonzero()[:, 0], places[known])

        final = self._run(batch, anchors, places, depths)[known]
        before = self._markov_table(batch.tokens[at])
        hidden = final + self._linear(before, "markov.out")
        drafted, wanted = self.compare(head, hidden, batch, at)
        overlap = torch.minimum(drafted.exp(), wanted).sum(-1)
        seen = torch.cat([final, before, torch.ones_like(final[:, :1])], -1).detach()
        doubt = functional.binary_cross_entropy_with_logits(
            seen @ self.weights[CONFIDENCE] / self.hidden**0.5, overlap.detach(), reduction="none"
        )
        losses = _ENTROPY_WEIGHT * cross_entropy(drafted, wanted) + _CONFIDENCE_WEIGHT * doubt
        losses += _DISTANCE_WEIGHT * 2 * (1 - overlap)
        emphasis = torch.exp(-depths[known] / _DECAY_LENGTH)
        return (emphasis * losses).sum() / emphasis.sum()

    def save(self, folder: Path) -> None:
        head, weights = self._head, self.weights
        tokens = torch.arange(self.target.embedding.outputs, device=self._state_scales.device)
        confidence = weights[CONFIDENCE] / self.hidden**0.5
        with torch.no_grad():
            changed = {
                "fc.weight": weights[head.projection.name] * self._state_scales,
                MARKOV_IN + ".weight": torch.cat(
                    [*map(self._markov_table, tokens.split(_TABLE_CHUNK))]
                ),
                MARKOV_OUT + ".weight": weights[head.head.name].float() @ weights["markov.out"],
                CONFIDENCE + ".weight": confidence[None, :-1],
                CONFIDENCE + ".bias": confidence[-1:],
            }
        self.write(folder, head, changed)

    def _run(self, batch: Batch, anchors: Array, places: Array, depths: Array) -> Array:
        """Every block at once, after the text. Each sees the text before its anchor, and itself."""
        head, (texts, length) = self._head, batch.tokens.shape
        starts = anchors.repeat_interleave(head.size, 1)
        tokens = torch.where(depths == 0, batch.tokens.gather(1, starts), head.mask_token)
        sees_text = batch.positions[:, None] < starts[:, :, None]
        sees_blocks = starts[:, :, None] == starts[:, None]
        rows = length + starts.shape[1]
        own = torch.eye(length, rows, dtype=torch.bool, device=tokens.device).expand(texts, -1, -1)
        ops = TorchLowering(
            self.weights,
            self.materials.compute.dtype,
            torch.cat([batch.tokens, tokens], 1),
            torch.cat([batch.positions.expand(texts, -1), places], 1),
            torch.cat([own, torch.cat([sees_text, sees_blocks], 2)], 1),
        )
        states = functional.pad(batch.states * self._state_scales, (0, 0, 0, rows - length))
        in_block = (torch.arange(rows, device=tokens.device) >= length)[:, None]
        return head.final_states(ops, states, in_block)[:, length:]

    def _markov_table(self, tokens: Array) -> Array:
        rows = self.weights[self._head.embedding.name][tokens].float()
        inner = self._linear(functional.rms_norm(rows, (self.hidden,)), "markov.inner")
        return self._linear(functional.silu(inner), "markov.in")

    def _linear(self, x: Array, name: str) -> Array:
        dtype = self.materials.compute.dtype
        return functional.linear(x.to(dtype), self.weights[name].to(dtype)).float()

    def _look_at_the_last_state(self) -> None:
        """A block reaches the target's states only by attention. Equal biases on the queries'
        and keys' fast rotations make that favour the nearest positions from the first step."""
        for block in self._head.blocks:
            attention = block.attention
            bias = torch.zeros(3, attention.heads, attention.head_dim)
            bias[:2, :, :_NEAR_FREQUENCIES] = (attention.head_dim / _NEAR_FREQUENCIES) ** 0.5 * 2
            self.add(bias_name(block.qkv), bias.flatten())
