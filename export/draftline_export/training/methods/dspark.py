"""Trains a DSpark head on blocks that start at random places in each answer."""

from pathlib import Path

import torch
from torch.nn import functional

from draftline_export.models.branches import SelfAttention
from draftline_export.models.heads import dspark
from draftline_export.training.compute import Array
from draftline_export.training.corpus import Batch
from draftline_export.training.methods.base import Materials, cross_entropy
from draftline_export.training.methods.head import HeadMethod
from draftline_export.training.operators import TorchOperators, bias_name

_BLOCK = 4
_RANK = 256
_ANCHOR_SHARE = 0.4
_DECAY_LENGTH = 2.0
_STATE_WEIGHT, _DISTANCE_WEIGHT = 3.0, 0.9
_NEAR_FREQUENCIES = 8
_FIRST_SHARPNESS = 2.2
_FIRST_SCALE = 0.1
_FIRST_SHARE = 0.6
_TABLE_CHUNK = 4096


class DsparkMethod(HeadMethod):
    """The Markov tables are trained as small networks over the target's own, and multiplied out
    at the end, so that what a common token teaches carries over to rare ones."""

    def __init__(self, materials: Materials) -> None:
        super().__init__(materials)
        hidden, rank = self.hidden, min(_RANK, self.hidden)
        self.config |= self.layer_config(1) | {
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
        self._head = head = dspark.describe_block_head(self.setting())
        self.initialize(head)
        for name in (f"{dspark.CONFIDENCE}.from.0", f"{dspark.CONFIDENCE}.from.0.biases"):
            del self.weights[name]
        self.add(dspark.CONFIDENCE, torch.zeros(hidden + rank + 1))
        self._gain = self.target_gain().to(materials.compute.device)
        first = materials.corpus.answers[0]
        by_tap = first.states[first.prompt_length - 1 :].float().unflatten(1, (-1, hidden))
        scales = by_tap.square().mean((0, 2)).rsqrt().repeat_interleave(hidden)
        self._state_scales = scales.to(materials.compute.device)
        self._start_as_a_linear_fit(rank)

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
        state = final + self.linear(before, "markov.out")
        drafted, wanted = self.compare(head, state * self._gain, batch, at)
        overlap = torch.minimum(drafted.exp(), wanted).sum(-1)
        seen = torch.cat([final, before, torch.ones_like(final[:, :1])], -1).detach()
        losses = functional.binary_cross_entropy_with_logits(
            seen @ self.weights[dspark.CONFIDENCE], overlap.detach(), reduction="none"
        )
        losses = losses + cross_entropy(drafted, wanted) + _DISTANCE_WEIGHT * 2 * (1 - overlap)
        losses = losses + _STATE_WEIGHT * self.state_error(state, batch, at)
        emphasis = torch.exp(-depths[known] / _DECAY_LENGTH)
        return (emphasis * losses).sum() / emphasis.sum()

    def save(self, folder: Path) -> None:
        head, weights, gain = self._head, self.weights, self._gain
        tokens = torch.arange(self.target.embedding.outputs, device=gain.device)
        output, confidence = weights[head.head.name].float() * gain, weights[dspark.CONFIDENCE]
        with torch.no_grad():
            table = torch.cat([*map(self._markov_table, tokens.split(_TABLE_CHUNK))])
            changed = {
                "fc.weight": weights[head.projection.name] * self._state_scales,
                "lm_head.weight": output,
                dspark.MARKOV_IN + ".weight": table,
                dspark.MARKOV_OUT + ".weight": output @ weights["markov.out"],
                dspark.CONFIDENCE + ".weight": confidence[None, :-1],
                dspark.CONFIDENCE + ".bias": confidence[-1:],
            }
        self.write(folder, head, changed)

    def _run(self, batch: Batch, anchors: Array, places: Array, depths: Array) -> Array:
        """Every block at once. Each sees the text before its anchor, and itself."""
        head, dtype = self._head, self.materials.compute.dtype
        text = TorchOperators(self.weights, dtype, positions=batch.positions)
        context = head.context(text, batch.states * self._state_scales)

        def memory(layer: int, keys: Array, values: Array) -> tuple[Array, Array]:
            mixer = head.blocks[layer].self_attention
            _, *earlier = text.split_heads(text.linear(context, mixer.qkv), mixer.attention)
            return torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)

        starts = anchors.repeat_interleave(head.size, 1)
        tokens = torch.where(depths == 0, batch.tokens.gather(1, starts), head.mask_token)
        sees_text = batch.positions[:, None] < starts[:, :, None]
        visible = torch.cat([sees_text, starts[:, :, None] == starts[:, None]], 2)
        ops = TorchOperators(self.weights, dtype, tokens, places, visible, memory=memory)
        return head.final_states(ops, 0, 1)

    def _embed(self, tokens: Array) -> Array:
        return self.normalize(self.weights[self._head.embedding.name][tokens])

    def _markov_table(self, tokens: Array) -> Array:
        rows = self._embed(tokens)
        inner = functional.silu(self.linear(rows, "markov.inner"))
        return self.linear(rows, "markov.direct") + self.linear(inner, "markov.in")

    def _start_as_a_linear_fit(self, rank: int) -> None:
        """The block's first row copies the fit's share from the last state, and the Markov tables
        hold the strongest part of the token's."""
        head, hidden = self._head, self.hidden

        def inputs(batch: Batch) -> Array:
            states = batch.states[:, :-1] * self._state_scales
            return torch.cat([states, self._embed(batch.tokens[:, 1:])], -1)

        of_states, of_token = self.fit_next_state(inputs).split([head.tapped_columns, hidden], 1)
        self.add(head.projection.name, of_states)
        directions = torch.linalg.svd(of_token).U[:, :rank]
        self.add("markov.out", directions)
        self.add("markov.direct", directions.T @ of_token)
        self.add("markov.inner", torch.randn(2 * hidden, hidden) * hidden**-0.5)
        self.add("markov.in", torch.zeros(rank, 2 * hidden))
        self.weights[head.final_norm.weight.name].data *= _FIRST_SHARE
        (block,) = head.blocks
        self._copy_the_row_before(block.self_attention)
        # The later rows start at the usual state, rather than at a copy of a mask's embedding.
        self.weights[block.mixer_norm.weight.name].data *= _FIRST_SCALE
        usual = self.normalize(self.materials.corpus.answers[0].states[:, -hidden:]).mean(0)
        self.add(bias_name(block.mixer.output), usual)

    def _copy_the_row_before(self, mixer: SelfAttention) -> None:
        """A block reaches the target's states only by attention, and would take many steps to find
        the last one. Biases on the fast rotations make a query match the key one place back."""
        attention, weights = mixer.attention, self.weights
        assert attention.rope and attention.query_norm and attention.key_norm
        width, half = attention.heads * attention.head_dim, attention.head_dim // 2
        angles = torch.tensor(attention.rope.frequencies[:_NEAR_FREQUENCIES])
        bias, near = torch.zeros(3, attention.heads, 2, half), slice(len(angles))
        bias[0, :, 0, near] = 1
        bias[1, :, 0, near] = angles.cos()
        bias[1, :, 1, near] = angles.sin()
        self.add(bias_name(mixer.qkv), bias.flatten() * (attention.head_dim / len(angles)) ** 0.5)
        copy = torch.eye(width, self.hidden)
        faint = _FIRST_SCALE * weights[mixer.qkv.name][: 2 * width].cpu()
        self.add(mixer.qkv.name, torch.cat([faint, copy]))
        self.add(mixer.output.name, copy.T)
        for norm in (attention.query_norm, attention.key_norm):
            weights[norm.weight.name].data *= _FIRST_SHARPNESS
