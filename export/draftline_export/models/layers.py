"""The operations that describe an architecture once, and the interface that lowers them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Literal, TypeVar

import numpy as np

from draftline.bundle.rotation import QueryAngles
from draftline_export.checkpoints.tensors import Derived, Matrix, Tensor
from draftline_export.models.rope import Rope

V = TypeVar("V")
Activation = Literal["silu", "gelu_tanh"]
Gate = Activation | Literal["sigmoid"]

EXPERTS, RECURRENCE, GATED_ATTENTION, BORROWED_CACHE = ONLY_ON_KERNELS = (
    "experts",
    "recurrent layers",
    "gated attention",
    "layers that read the target's cache",
)
"""A part that goes beyond Llama's kind names that as its `feature`. No GPU graph has these."""


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalization."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    """Added to the weight, where a checkpoint stores the gain less one."""
    groups: int = 1
    """Each run of columns is normalized on its own."""

    def for_each_of(self, groups: int) -> "Norm":
        """So many runs, which share the weight."""
        name, width = f"{self.weight.name}.tiled", groups * self.weight.shape[0]
        tiled = Derived(name, (width,), wholes=(self.weight,), derive=lambda w: np.tile(w, groups))
        return replace(self, weight=tiled, groups=groups)


@dataclass(frozen=True)
class Attention:
    """Self-attention. Each head's query and key are normalized, and then rotated."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    """It turns a head's first 2 * len(rope.frequencies) values, and leaves the rest."""
    window: int | None = None
    """How many positions a token sees, up to and including its own."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    causal: bool = True
    """Otherwise a pass is one chain, and each of its rows sees to its end."""
    window_from_last: bool = False
    """A pass is one chain, and each row's window starts where the last row's does, or at itself."""
    queries: QueryAngles | None = None
    shares: int | None = None
    """The earlier layer that is given the same keys and values, so one cache can serve both."""

    @property
    def is_plain(self) -> bool:
        """What a row sees doesn't depend on the rows after it, as fused operators assume."""
        return self.causal and not self.window_from_last

    @property
    def feature(self) -> str | None:
        return "queries that depend on their position" if self.queries else None


@dataclass(frozen=True)
class Convolution:
    """Causal, and of each channel on its own."""

    weights: Tensor
    """[taps, channels], the newest input's first."""
    bias: Tensor | None = None
    activation: Activation | None = None
    feature = RECURRENCE

    @classmethod
    def from_torch(
        cls, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> "Convolution":
        """From the weight of a depthwise Conv1d, which is [channels, 1, taps], oldest first."""
        name, (channels, _, taps) = f"{weight.name}.by_tap", weight.shape
        by_tap = Derived(name, (taps, channels), wholes=(weight,), derive=lambda w: w[:, 0, ::-1].T)
        return cls(by_tap, bias, activation)


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, as runtime/kernels/recurrence.h has it."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    rates: Tensor
    step_bias: Tensor
    epsilon: float = 1e-6
    feature = RECURRENCE


@dataclass(frozen=True)
class Routing:
    """The best `count` experts, weighed by their shares of the scores' softmax."""

    count: int
    renormalized: bool
    scales: Tensor | None = None
    """For each expert's weight."""
    feature = EXPERTS


class Lowering(ABC, Generic[V]):
    """Turns layers into operations on values of type V, each of shape [rows, features]."""

    @cached_property
    def shared(self) -> dict[Hashable, V]:
        """What one layer leaves for later ones."""
        return {}

    @abstractmethod
    def embed(self, table: Matrix, scale: float) -> V: ...

    @abstractmethod
    def linear(
        self, x: V, matrix: Matrix, *, norm: Norm | None = None, residual: V | None = None
    ) -> V:
        """residual + matrix @ norm(x) + bias"""

    @abstractmethod
    def gated_linear(self, x: V, matrix: Matrix, *, norm: Norm | None, activation: Activation) -> V:
        """activation(gate) * up, where `linear` gives gate and then up."""

    @abstractmethod
    def normalize(self, x: V, norm: Norm | None) -> V: ...

    @abstractmethod
    def add_normalized(self, x: V, norm: Norm, residual: V) -> V:
        """residual + norm(x)"""

    @abstractmethod
    def attention(self, qkv: V, attention: Attention, layer: int) -> V: ...

    @abstractmethod
    def wanted_rows(self, x: V) -> V:
        """The rows that need logits."""

    @abstractmethod
    def mark_residual(self, x: V, depth: int) -> None:
        """Says that `x` is the residual stream after `depth` blocks, which a head may read."""

    @abstractmethod
    def states(self, width: int) -> V:
        """The rows that the runtime passes to a head."""

    @abstractmethod
    def emit(self, x: V, width: int) -> None:
        """Returns `x` to the runtime, beside a head's logits."""

    @abstractmethod
    def columns(self, x: V, start: int, end: int) -> V: ...

    @abstractmethod
    def join(self, *parts: V) -> V:
        """Side by side."""

    @abstractmethod
    def add(self, x: V, y: V) -> V: ...

    @abstractmethod
    def multiply(self, x: V, factor: V | float) -> V:
        """`factor` may be one column."""

    @abstractmethod
    def silu(self, x: V) -> V: ...

    # Only the parts with a `feature` use the rest, so a lowering that refuses those lacks them.

    def scale(self, x: V, factor: Tensor) -> V:
        """By a tensor of one value."""
        raise NotImplementedError

    def gate(self, x: V, gates: V, kind: Gate) -> V:
        """x * kind(gates), where each gate serves an equal run of columns."""
        raise NotImplementedError

    def cap(self, x: V, limit: float) -> V:
        """limit * tanh(x / limit)"""
        raise NotImplementedError

    def convolve(self, x: V, convolution: Convolution) -> V:
        raise NotImplementedError

    def delta_rule(self, qkv: V, gates: V, rule: DeltaRule) -> V:
        """`gates` are each head's strength, and then each one's time step."""
        raise NotImplementedError

    def route(self, scores: V, routing: Routing) -> V:
        """The chosen experts, and then their weights."""
        raise NotImplementedError

    def experts(self, x: V, matrix: Matrix, routes: V, activation: Activation | None = None) -> V:
        """A product by each chosen expert, side by side, of x or of that route's share of it."""
        raise NotImplementedError

    def combine(self, results: V, routes: V, width: int, residual: V | None) -> V:
        """residual + the weighed sum of the results"""
        raise NotImplementedError

    def spread(self, results: V, routes: V, width: int, filler: float) -> V:
        """Each result in its expert's run of columns."""
        raise NotImplementedError
