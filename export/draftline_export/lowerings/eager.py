"""Runs an architecture in numpy, in float32, straight from its checkpoint."""

import numpy as np

from draftline.arrays import Floats, softmax
from draftline.bundle.rotation import QueryAngles
from draftline_export.checkpoints.checkpoint import TensorReader
from draftline_export.checkpoints.tensors import Matrix, Tensor
from draftline_export.models.layers import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Gate,
    Lowering,
    Norm,
    Routing,
)
from draftline_export.models.rope import Rope


class EagerLowering(Lowering[Floats]):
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
        self, x: Floats, matrix: Matrix, *, norm: Norm | None, activation: Activation
    ) -> Floats:
        gate, up = np.hsplit(self.linear(x, matrix, norm=norm), 2)
        return _activate(gate, activation) * up

    def add_normalized(self, x: Floats, norm: Norm, residual: Floats) -> Floats:
        return residual + self.normalize(x, norm)

    def attention(self, qkv: Floats, attention: Attention, layer: int) -> Floats:
        rows, heads, kv_heads = len(qkv), attention.heads, attention.kv_heads
        by_head = qkv.reshape(rows, -1, attention.head_dim).swapaxes(0, 1)
        queries, keys, values = np.split(by_head, [heads, heads + kv_heads])
        angles = attention.queries or QueryAngles()
        queries = _rotate(
            self.normalize(queries, attention.query_norm), attention.rope, angles.lead
        )
        queries = queries * angles.scales(rows)[:, None]
        keys = _rotate(self.normalize(keys, attention.key_norm), attention.rope)
        keys, values = (np.repeat(x, heads // kv_heads, axis=0) for x in (keys, values))
        scores = queries @ keys.swapaxes(1, 2) * attention.scale
        places, window = np.arange(rows), attention.window or rows
        ends = rows - 1 if attention.window_from_last else places
        visible = places >= np.minimum(ends - window + 1, places)[:, None]
        if attention.causal:
            visible &= np.tri(rows, dtype=bool)
        weights = softmax(np.where(visible, scores, -np.inf))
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
        return _activate(x, "silu")

    def normalize(self, x: Floats, norm: Norm | None) -> Floats:
        if norm is None:
            return x
        runs = x.reshape(*x.shape[:-1], norm.groups, -1)
        runs = runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon)
        normalized: Floats = runs.reshape(x.shape) * (
            self._checkpoint.read(norm.weight) + norm.offset
        )
        return normalized

    def scale(self, x: Floats, factor: Tensor) -> Floats:
        return x * self._checkpoint.read(factor)

    def gate(self, x: Floats, gates: Floats, kind: Gate) -> Floats:
        return x * _activate(gates, kind).repeat(x.shape[1] // gates.shape[1], axis=1)

    def cap(self, x: Floats, limit: float) -> Floats:
        capped: Floats = limit * np.tanh(x / limit)
        return capped

    def convolve(self, x: Floats, convolution: Convolution) -> Floats:
        y = np.zeros_like(x)
        for back, weights in enumerate(self._checkpoint.read(convolution.weights)[: len(x)]):
            y[back:] += weights * x[: len(x) - back]
        if convolution.bias:
            y += self._checkpoint.read(convolution.bias)
        return _activate(y, convolution.activation) if convolution.activation else y

    def delta_rule(self, qkv: Floats, gates: Floats, rule: DeltaRule) -> Floats:
        rows, width = len(qkv), 2 * rule.key_heads * rule.key_dim
        both = qkv[:, :width].reshape(rows, 2, rule.key_heads, 1, rule.key_dim)
        both = both / np.sqrt(np.square(both).sum(axis=-1, keepdims=True) + rule.epsilon)
        both = both.repeat(rule.heads // rule.key_heads, axis=2)
        values = qkv[:, width:].reshape(rows, rule.heads, 1, rule.value_dim)
        strengths, steps = np.hsplit(gates, 2)
        rates, step_bias = map(self._checkpoint.read, (rule.rates, rule.step_bias))
        decays = np.exp(-rates * np.logaddexp(np.float32(0), steps + step_bias))[..., None, None]
        strengths = _activate(strengths, "sigmoid")[..., None, None]
        state, y = (
            np.zeros((rule.heads, rule.key_dim, rule.value_dim), np.float32),
            np.empty_like(values),
        )
        for row, (query, key) in enumerate(both):
            state *= decays[row]
            state += key.swapaxes(1, 2) * (strengths[row] * (values[row] - key @ state))
            y[row] = query @ state * rule.key_dim**-0.5
        return y.reshape(rows, -1)

    def route(self, scores: Floats, routing: Routing) -> Floats:
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : routing.count]
        weights = np.take_along_axis(softmax(scores), chosen, axis=1)
        if routing.renormalized:
            weights /= weights.sum(axis=1, keepdims=True)
        if routing.scales:
            weights *= self._checkpoint.read(routing.scales)[chosen]
        return np.hstack([chosen, weights], dtype=np.float32)

    def experts(
        self, x: Floats, matrix: Matrix, routes: Floats, activation: Activation | None = None
    ) -> Floats:
        chosen, outputs, first = np.hsplit(routes, 2)[0], matrix.outputs, 0
        inputs = np.broadcast_to(
            x.reshape(len(x), -1, matrix.inputs), (*chosen.shape, matrix.inputs)
        )
        y = np.empty((*chosen.shape, outputs), np.float32)
        for piece in self._checkpoint.matrix_pieces(matrix):
            for rows in np.split(piece, range(outputs - first % outputs, len(piece), outputs)):
                (expert, column), first = divmod(first, outputs), first + len(rows)
                y[chosen == expert, column : column + len(rows)] = inputs[chosen == expert] @ rows.T
        if activation:
            y = _activate(y[..., : outputs // 2], activation) * y[..., outputs // 2 :]
        return y.reshape(len(x), -1)

    def combine(
        self, results: Floats, routes: Floats, width: int, residual: Floats | None
    ) -> Floats:
        y: Floats = np.einsum(
            "rk,rkw->rw", np.hsplit(routes, 2)[1], results.reshape(len(routes), -1, width)
        )
        return y if residual is None else residual + y

    def spread(self, results: Floats, routes: Floats, width: int, filler: float) -> Floats:
        chosen = np.hsplit(routes, 2)[0].astype(np.intp)
        runs, y = (
            results.reshape(*chosen.shape, -1),
            np.full((len(routes), width), filler, np.float32),
        )
        np.put_along_axis(y.reshape(len(y), -1, runs.shape[2]), chosen[..., None], runs, axis=1)
        return y


def _activate(x: Floats, kind: Gate) -> Floats:
    inner = 0.7978845608 * (x + 0.044715 * x**3) if kind == "gelu_tanh" else x / 2
    share: Floats = 0.5 + 0.5 * np.tanh(inner)
    return share if kind == "sigmoid" else x * share


def _rotate(x: Floats, rope: Rope | None, first_position: int = 0) -> Floats:
    if rope is None:
        return x
    cos, sin = (table[first_position:] for table in rope.tables(first_position + x.shape[1]))
    first, second, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
