"""What a block adds to the residual stream: a mixer of positions, and a feed-forward network."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from draftline_export.checkpoints.tensors import Matrix
from draftline_export.models.layers import (
    GATED_ATTENTION,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Gate,
    Lowering,
    Norm,
    Routing,
    V,
)


@dataclass(frozen=True, kw_only=True)
class Mixer(ABC):
    output: Matrix

    @abstractmethod
    def mix(self, ops: Lowering[V], x: V, norm: Norm | None, layer: int) -> V:
        """What `output` reads."""


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Mixer):
    qkv: Matrix
    attention: Attention
    gate: Matrix | None = None
    """For a sigmoid on each head, or on each value."""

    @property
    def feature(self) -> str | None:
        return GATED_ATTENTION if self.gate else None

    def mix(self, ops: Lowering[V], x: V, norm: Norm | None, layer: int) -> V:
        y = ops.attention(ops.linear(x, self.qkv, norm=norm), self.attention, layer)
        return ops.gate(y, ops.linear(x, self.gate, norm=norm), "sigmoid") if self.gate else y


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Mixer):
    """LFM2's: the projection gives B, C and x, for C * convolution(B * x)."""

    projection: Matrix
    convolution: Convolution

    def mix(self, ops: Lowering[V], x: V, norm: Norm | None, layer: int) -> V:
        all_three, width = ops.linear(x, self.projection, norm=norm), self.output.inputs
        b, c, x = (ops.columns(all_three, n * width, (n + 1) * width) for n in range(3))
        return ops.multiply(c, ops.convolve(ops.multiply(b, x), self.convolution))


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Mixer):
    qkv: Matrix
    convolution: Convolution
    strengths_and_steps: Matrix
    rule: DeltaRule
    norm: Norm
    gate: Matrix
    activation: Gate

    def mix(self, ops: Lowering[V], x: V, norm: Norm | None, layer: int) -> V:
        qkv = ops.convolve(ops.linear(x, self.qkv, norm=norm), self.convolution)
        y = ops.delta_rule(qkv, ops.linear(x, self.strengths_and_steps, norm=norm), self.rule)
        return ops.gate(
            ops.normalize(y, self.norm), ops.linear(x, self.gate, norm=norm), self.activation
        )


class FeedForward(ABC):
    @abstractmethod
    def run(self, ops: Lowering[V], x: V, norm: Norm | None, residual: V | None = None) -> V: ...


@dataclass(frozen=True)
class Mlp(FeedForward):
    gate_up: Matrix
    down: Matrix
    activation: Activation = "silu"

    def run(self, ops: Lowering[V], x: V, norm: Norm | None, residual: V | None = None) -> V:
        hidden = ops.gated_linear(x, self.gate_up, norm=norm, activation=self.activation)
        return ops.linear(hidden, self.down, residual=residual)


@dataclass(frozen=True)
class Mixture(FeedForward):
    router: Matrix
    routing: Routing
    experts: Mlp
    router_norm: Norm | None = None
    """Where the router doesn't read what the experts do."""
    shared: tuple[Mlp, Matrix] | None = None
    """An expert for every token, and its sigmoid gate."""

    def run(self, ops: Lowering[V], x: V, norm: Norm | None, residual: V | None = None) -> V:
        experts, read = self.experts, ops.normalize(x, norm)
        scored = ops.normalize(x, self.router_norm) if self.router_norm else read
        routes = ops.route(ops.linear(scored, self.router), self.routing)
        hidden = ops.experts(read, experts.gate_up, routes, experts.activation)
        results = ops.experts(hidden, experts.down, routes)
        y = ops.combine(results, routes, experts.down.outputs, residual)
        if not self.shared:
            return y
        expert, gate = self.shared
        return ops.add(y, ops.gate(expert.run(ops, read, None), ops.linear(read, gate), "sigmoid"))
