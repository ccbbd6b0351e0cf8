"""Runs an architecture or a head in torch, on batches, from the description of its program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from draftline.program.steps import Activation
from draftline_export.checkpoints.tensors import SourceMatrix
from draftline_export.models.layers import AttentionSpec, NormSpec, Operators
from draftline_export.models.rope import Rope
from draftline_export.training.compute import Array

Memory = Callable[[int, Array, Array], tuple[Array, Array]]
"""From a layer and its new keys and values, to all that its queries may see."""
_ACTIVATIONS = {"silu": functional.silu, "gelu_tanh": partial(functional.gelu, approximate="tanh")}


def bias_name(matrix: SourceMatrix) -> str:
    return f"{matrix.name}.biases"


def factor_names(matrix: str) -> tuple[str, str]:
    """Of the two factors of a low-rank change to a matrix, which it may have."""
    return f"{matrix}.down", f"{matrix}.up"


@dataclass
class TorchOperators(Operators[Array]):
    """Values are [batch, rows, features]."""

    weights: Mapping[str, Array]
    """Stacked matrices and their biases by the matrix's name, and gains by their tensor's."""
    dtype: Any
    tokens: Array = None
    positions: Array = None
    visible: Array = None
    """[batch, rows, keys]"""
    key_positions: Array = None
    """Where they aren't the rows' own. Only a window needs them."""
    memory: Memory | None = None
    wanted: Any = ...
    residuals: dict[int, Array] = field(default_factory=dict)
    _angles: dict[Rope, tuple[Array, Array]] = field(default_factory=dict)
    _masks: dict[int | None, Array] = field(default_factory=dict)

    def embed(self, table: SourceMatrix, scale: float) -> Array:
        return functional.embedding(self.tokens, self.weights[table.name]).float() * scale

    def linear(
        self,
        x: Array,
        matrix: SourceMatrix,
        *,
        norm: NormSpec | None = None,
        residual: Array = None,
        gate: Activation | None = None,
    ) -> Array:
        weight = self.weights[matrix.name].to(self.dtype)
        bias = self.weights[bias_name(matrix)].to(self.dtype) if matrix.biases else None
        x = self.normalize(x, norm).to(self.dtype)
        y = functional.linear(x, weight, bias)
        down, up = map(self.weights.get, factor_names(matrix.name))
        if down is not None and up is not None:
            y = y + x @ down.to(self.dtype).T @ up.to(self.dtype).T
        if gate:
            gates, up = y.chunk(2, -1)
            y = _ACTIVATIONS[gate](gates) * up
        return y if residual is None else residual + y

    def split_heads(self, qkv: Array, attention: AttentionSpec) -> tuple[Array, Array, Array]:
        """Queries, keys and values, as [batch, heads, rows, head size]."""
        by_head = qkv.unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
        queries, keys, values = by_head.split([attention.heads, *[attention.kv_heads] * 2], 1)
        queries = self._rotate(self.normalize(queries, attention.query_norm), attention.rope)
        keys = self._rotate(self.normalize(keys, attention.key_norm), attention.rope)
        return queries, keys, values

    def attention(self, qkv: Array, attention: AttentionSpec, layer: int) -> Array:
        (batch, rows, _), groups, size = qkv.shape, attention.kv_heads, attention.head_dim
        queries, keys, values = self.split_heads(qkv, attention)
        if self.memory:
            keys, values = self.memory(layer, keys, values)
        # Heads that share a key become more rows, so that the keys aren't repeated.
        queries = queries.reshape(batch, groups, -1, size)
        y = functional.scaled_dot_product_attention(
            queries, keys, values, self._mask(attention), scale=attention.scale
        )
        return y.reshape(batch, -1, rows, size).transpose(1, 2).flatten(2)

    def wanted_rows(self, x: Array) -> Array:
        return x[self.wanted]

    def mark_residual(self, x: Array, depth: int) -> None:
        self.residuals[depth] = x

    def columns(self, x: Array, start: int, end: int) -> Array:
        return x[..., start:end]

    def join(self, *parts: Array) -> Array:
        return torch.cat(parts, -1).float()

    def normalize(self, x: Array, norm: NormSpec | None, residual: Array = None) -> Array:
        if norm is None:
            return x
        gain = self.weights[norm.weight.name] + norm.offset
        y = functional.rms_norm(x.float(), gain.shape, gain, norm.epsilon)
        return y if residual is None else residual + y

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def multiply(self, x: Array, factor: Array) -> Array:
        return x * factor

    def silu(self, x: Array) -> Array:
        return functional.silu(x)

    def _rotate(self, x: Array, rope: Rope | None) -> Array:
        if rope is None:
            return x.to(self.dtype)
        if rope not in self._angles:
            frequencies = torch.tensor(rope.frequencies, device=x.device)
            angles = self.positions[:, None, :, None] * frequencies
            self._angles[rope] = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        (cos, sin), half = self._angles[rope], len(rope.frequencies)
        first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        turned = (first * cos - second * sin, second * cos + first * sin, rest)
        return torch.cat([part.to(self.dtype) for part in turned], -1)

    def _mask(self, attention: AttentionSpec) -> Array:
        if attention.window not in self._masks:
            visible = self.visible
            if attention.window:
                keys = self.positions if self.key_positions is None else self.key_positions
                visible = visible & (self.positions[:, :, None] - keys[:, None] < attention.window)
            visible = visible.repeat(1, attention.heads // attention.kv_heads, 1)[:, None]
            self._masks[attention.window] = torch.where(visible, 0, -torch.inf).to(self.dtype)
        return self._masks[attention.window]
