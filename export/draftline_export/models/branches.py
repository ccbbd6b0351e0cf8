"""What a block adds to the residual stream: a mixer of positions, and a feed-forward network."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from draftline.program.steps import Activation, Experts, RowOperation
from draftline_export.checkpoints.tensors import SourceMatrix, Tensor
from draftline_export.models.layers import (
    EXPERTS,
    GATED_ATTENTION,
    AttentionSpec,
    NormSpec,
    Operators,
    V,
)


@dataclass(frozen=True, kw_only=True)
class Mixer(ABC):
    output: SourceMatrix

    @abstractmethod
    def mix(self, ops: Operators[V], x: V, norm: NormSpec | None, layer: int) -> V:
        """What `output` reads."""


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Mixer):
    qkv: SourceMatrix
    attention: AttentionSpec
    gate: SourceMatrix | None = None
    """For a sigmoid on each head, or on each value."""

    @property
    def feature(self) -> str | None:
        return GATED_ATTENTION if self.gate else None

    def mix(self, ops: Operators[V], x: V, norm: NormSpec | None, layer: int) -> V:
        y = ops.attention(ops.linear(x, self.qkv, norm=norm), self.attention, layer)
        return ops.gate(y, ops.linear(x, self.gate, norm=norm), "sigmoid") if self.gate else y


class FeedForward(ABC):
    @abstractmethod
    def run(self, ops: Operators[V], x: V, norm: NormSpec | None, residual: V | None = None) -> V:
        """residual + the network's result for norm(x)"""


@dataclass(frozen=True)
class Mlp(FeedForward):
    gate_up: SourceMatrix
    down: SourceMatrix
    activation: Activation = "silu"

    def run(self, ops: Operators[V], x: V, norm: NormSpec | None, residual: V | None = None) -> V:
        hidden = ops.linear(x, self.gate_up, norm=norm, gate=self.activation)
        return ops.linear(hidden, self.down, residual=residual)


@dataclass(frozen=True)
class Routing:
    """The best `count` experts, weighed by their shares of the scores' softmax."""

    count: int
    renormalized: bool
    scales: Tensor | None = None
    """For each expert's weight."""
    feature = EXPERTS

    def routes(self, ops: Operators[V], scores: V) -> V:
        """The chosen experts, and then their weights."""
        kind = "route_renormalized" if self.renormalized else "route"
        return ops.step(RowOperation, kind, scores, scales=self.scales, width=2 * self.count)

    def products(
        self,
        ops: Operators[V],
        x: V,
        matrix: SourceMatrix,
        routes: V,
        gate: Activation | None = None,
    ) -> V:
        width = self.count * matrix.outputs // (2 if gate else 1)
        return ops.step(Experts, x, matrix, routes, gate, width=width)


@dataclass(frozen=True)
class Mixture(FeedForward):
    router: SourceMatrix
    routing: Routing
    experts: Mlp
    router_norm: NormSpec | None = None
    """Where the router doesn't read what the experts do."""
    shared: tuple[Mlp, SourceMatrix] | None = None
    """An expert for every token, and its sigmoid gate."""

    def run(self, ops: Operators[V], x: V, norm: NormSpec | None, residual: V | None = None) -> V:
        experts, read = self.experts, ops.normalize(x, norm)
        scored = ops.normalize(x, self.router_norm) if self.router_norm else read
        routes = self.routing.routes(ops, ops.linear(scored, self.router))
        hidden = self.routing.products(ops, read, experts.gate_up, routes, experts.activation)
        results = self.routing.products(ops, hidden, experts.down, routes)
        y = ops.step(RowOperation, "combine", results, routes, residual, width=experts.down.outputs)
        if not self.shared:
            return y
        expert, gate = self.shared
        return ops.add(y, ops.gate(expert.run(ops, read, None), ops.linear(read, gate), "sigmoid"))
