"""Runs an architecture in numpy, in float32, straight from its checkpoint."""

import numpy as np

from draftline.arrays import Floats, softmax
from draftline_export.checkpoints.checkpoint import TensorReader
from draftline_export.checkpoints.tensors import Matrix
from draftline_export.models.layers import Activation, Attention, Norm
from draftline_export.models.rope import Rope


class EagerLowering:
    def __init__(
        self, checkpoint: TensorReader, tokens: list[int], states: Floats | None = None
    ) -> None:
        self._checkpoint = checkpoint
        self._tokens = np.array(tokens)
        self._states = states
        self.residuals: dict[int, Floats] = {}

    def embed(self, table: Matrix, scale: float) -> Floats:
        return self._checkpoint.rows(self._tokens, *table.parts) * scale

    def linear(
        self, x: Floats, matrix: Matrix, *, norm: Norm | None = None, residual: Floats | None = None
    ) -> Floats:
        x = self.normalize(x, norm)
        y = np.hstack([x @ piece.T for piece in self._checkpoint.matrix_pieces(matrix)])
        if matrix.biases:
            y += self._checkpoint.read(*matrix.biases)
        return y if residual is None else residual + y

    def gated_linear(
        self, x: Floats, matrix: Matrix, *, norm: Norm, activation: Activation
    ) -> Floats:
        gate, up = np.hsplit(self.linear(x, matrix, norm=norm), 2)
        inner = gate / 2 if activation == "silu" else 0.7978845608 * (gate + 0.044715 * gate**3)
        gated: Floats = gate * (0.5 + 0.5 * np.tanh(inner)) * up
        return gated

    def add_normalized(self, x: Floats, norm: Norm, residual: Floats) -> Floats:
        return residual + self.normalize(x, norm)

    def attention(self, qkv: Floats, attention: Attention, layer: int) -> Floats:
        rows, heads, kv_heads = len(qkv), attention.heads, attention.kv_heads
        by_head = qkv.reshape(rows, -1, attention.head_dim).swapaxes(0, 1)
        queries, keys, values = np.split(by_head, [heads, heads + kv_heads])
        queries = _rotate(self.normalize(queries, attention.query_norm), attention.rope)
        keys = _rotate(self.normalize(keys, attention.key_norm), attention.rope)
        keys, values = (np.repeat(x, heads // kv_heads, axis=0) for x in (keys, values))
        scores = queries @ keys.swapaxes(1, 2) * attention.scale
        visible = np.tri(rows, dtype=bool) & ~np.tri(
            rows, k=-(attention.window or rows), dtype=bool
        )
        weights = softmax(np.where(visible, scores, -np.inf) if attention.causal else scores)
        y: Floats = (weights @ values).swapaxes(0, 1).reshape(rows, -1)
        return y

    def wanted_rows(self, x: Floats) -> Floats:
        return x

    def mark_residual(self, x: Floats, depth: int) -> None:
        self.residuals[depth] = x

    def states(self, width: int) -> Floats:
        return np.reshape(np.asarray(self._states), (len(self._tokens), width))

    def emit(self, x: Floats, width: int) -> None:
        """A reference holds only logits."""

    def columns(self, x: Floats, start: int, end: int) -> Floats:
        return x[:, start:end]

    def join(self, *parts: Floats) -> Floats:
        return np.hstack(parts)

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y

    def multiply(self, x: Floats, factor: Floats | float) -> Floats:
        return x * factor

    def silu(self, x: Floats) -> Floats:
        return x * (0.5 + 0.5 * np.tanh(x / 2))

    def normalize(self, x: Floats, norm: Norm | None) -> Floats:
        if norm is None:
            return x
        root_mean_square = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norm.epsilon)
        normalized: Floats = (
            x / root_mean_square * (self._checkpoint.read(norm.weight) + norm.offset)
        )
        return normalized


def _rotate(x: Floats, rope: Rope | None) -> Floats:
    if rope is None:
        return x
    cos, sin = rope.tables(x.shape[1])
    first, second, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
