"""The layers that only Gemma 4 has."""

from dataclasses import dataclass

from draftline_export.checkpoints.tensors import SourceMatrix, Tensor
from draftline_export.models.branches import FeedForward, Mixture, Mlp, SelfAttention
from draftline_export.models.layers import NormSpec, Operators, V
from draftline_export.models.network import Architecture, Block

_PER_LAYER = "per-layer inputs"


def keys_and_values(
    ops: Operators[V], projected: V, first: int, end: int, value_norm: NormSpec
) -> V:
    """From these columns of a product. Where they hold no values, the keys stand in."""
    width = value_norm.weight.shape[0]
    values = ops.normalize(ops.columns(projected, end - width, end), value_norm)
    return ops.join(ops.columns(projected, first, first + width), values)


@dataclass(frozen=True, kw_only=True)
class SharingAttention(SelfAttention):
    value_norm: NormSpec | None
    """Without one, `qkv` gives only queries, and `ops.shared` holds the rest for its kind."""
    kind: str

    @property
    def feature(self) -> str:
        return "shared caches"

    def mix(self, ops: Operators[V], x: V, norm: NormSpec | None, layer: int) -> V:
        queries, width = ops.linear(x, self.qkv, norm=norm), self.output.inputs
        if self.value_norm:
            ops.shared[self.kind] = keys_and_values(
                ops, queries, width, self.qkv.outputs, self.value_norm
            )
            queries = ops.columns(queries, 0, width)
        return ops.attention(ops.join(queries, ops.shared[self.kind]), self.attention, layer)


@dataclass(frozen=True)
class MlpAndMixture(FeedForward):
    mlp: Mlp
    after_mlp: NormSpec
    mixture_norm: NormSpec
    mixture: Mixture
    after_mixture: NormSpec

    def run(self, ops: Operators[V], x: V, norm: NormSpec | None, residual: V | None = None) -> V:
        y = ops.normalize(self.mlp.run(ops, x, norm), self.after_mlp)
        y = ops.normalize(self.mixture.run(ops, x, self.mixture_norm), self.after_mixture, y)
        return y if residual is None else ops.add(residual, y)


@dataclass(frozen=True)
class LayerInput:
    gate: SourceMatrix
    projection: SourceMatrix
    norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class Gemma4Block(Block):
    layer_input: LayerInput | None
    scalar: Tensor

    def run(self, ops: Operators[V], x: V, layer: int, attended: V | None = None) -> V:
        x = super().run(ops, x, layer, attended)
        if own := self.layer_input:
            width = own.gate.outputs
            given = ops.columns(ops.shared[_PER_LAYER], layer * width, (layer + 1) * width)
            gated = ops.gate(given, ops.linear(x, own.gate), "gelu_tanh")
            x = ops.normalize(ops.linear(gated, own.projection), own.norm, x)
        return ops.multiply(x, self.scalar)


@dataclass(frozen=True, kw_only=True)
class WithLayerInputs(Architecture):
    """Every layer's input lies side by side, so that a token reads one row of the large table."""

    table: SourceMatrix
    projection: SourceMatrix
    projection_norm: NormSpec

    def first_states(self, ops: Operators[V]) -> V:
        x = super().first_states(ops)
        looked_up = ops.embed(self.table, (self.table.inputs / len(self.blocks)) ** 0.5)
        both = ops.normalize(ops.linear(x, self.projection), self.projection_norm, looked_up)
        ops.shared[_PER_LAYER] = ops.multiply(both, 0.5**0.5)
        return x
