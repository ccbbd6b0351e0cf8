"""The layers that describe an architecture once, and the interface that lowers them to a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from draftline_export.checkpoints.tensors import Matrix, Tensor
from draftline_export.models.rope import Rope

V = TypeVar("V")
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalization."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    """Added to the weight, where a checkpoint stores the gain less one."""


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
    """How many positions a token sees, itself included."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    causal: bool = True
    """Otherwise a pass is one chain, and each of its rows sees them all."""


class Lowering(Protocol[V]):
    """Turns layers into operations on values of type V, each of shape [rows, features]."""

    def embed(self, table: Matrix, scale: float) -> V: ...

    def linear(
        self, x: V, matrix: Matrix, *, norm: Norm | None = None, residual: V | None = None
    ) -> V:
        """residual + matrix @ norm(x) + bias"""

    def gated_linear(self, x: V, matrix: Matrix, *, norm: Norm, activation: Activation) -> V:
        """activation(gate) * up, where `linear` gives gate and then up."""

    def add_normalized(self, x: V, norm: Norm, residual: V) -> V:
        """residual + norm(x)"""

    def attention(self, qkv: V, attention: Attention, layer: int) -> V: ...

    def wanted_rows(self, x: V) -> V:
        """The rows that need logits."""

    def mark_residual(self, x: V, depth: int) -> None:
        """Says that `x` is the residual stream after `depth` blocks, which a head may read."""


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix
    activation: Activation = "silu"
    output_norm: Norm | None = None
    down_norm: Norm | None = None
    """These two normalize a branch's result before it joins the residual."""

    @property
    def matrices(self) -> list[Matrix]:
        return [self.qkv, self.output, self.gate_up, self.down]

    @property
    def norms(self) -> list[Norm]:
        inner = (self.attention.query_norm, self.attention.key_norm)
        norms = (self.attention_norm, self.mlp_norm, self.output_norm, self.down_norm, *inner)
        return [norm for norm in norms if norm]

    def run(
        self,
        ops: Lowering[V],
        x: V,
        layer: int,
        attended: V | None = None,
        narrow: Callable[[V], V] | None = None,
    ) -> V:
        """`attended` is what the attention reads, where that isn't `x` normalized. `narrow` drops
        rows once the attention has cached them."""

        def join(residual: V, branch: V, matrix: Matrix, norm: Norm | None) -> V:
            if norm:
                return ops.add_normalized(ops.linear(branch, matrix), norm, residual)
            return ops.linear(branch, matrix, residual=residual)

        if attended is None:
            qkv = ops.linear(x, self.qkv, norm=self.attention_norm)
        else:
            qkv = ops.linear(attended, self.qkv)
        mixed = ops.attention(qkv, self.attention, layer)
        if narrow:
            x, mixed = narrow(x), narrow(mixed)
        x = join(x, mixed, self.output, self.output_norm)
        hidden = ops.gated_linear(x, self.gate_up, norm=self.mlp_norm, activation=self.activation)
        return join(x, hidden, self.down, self.down_norm)


@dataclass(frozen=True)
class Architecture:
    name: str
    max_positions: int
    embedding: Matrix
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: Matrix
    embedding_scale: float = 1.0

    @property
    def matrices(self) -> list[Matrix]:
        """Each once, though a tied head is the embedding."""
        inner = [matrix for block in self.blocks for matrix in block.matrices]
        return list(dict.fromkeys([self.embedding, *inner, self.head]))

    @property
    def norms(self) -> list[Norm]:
        return [self.final_norm, *(norm for block in self.blocks for norm in block.norms)]

    def positions_with(self, context: int) -> int:
        """The most that it takes with the rotary frequencies of a bundle for `context`."""
        ropes = (block.attention.rope for block in self.blocks)
        switches = (rope.switch for rope in ropes if rope and rope.switch)
        return min([self.max_positions, *(switch for switch in switches if switch >= context)])

    def final_states(self, ops: Lowering[V], narrow: Callable[[V], V] | None = None) -> V:
        """`narrow` selects the rows whose final states are needed."""
        x = ops.embed(self.embedding, self.embedding_scale)
        ops.mark_residual(x, 0)
        for layer, block in enumerate(self.blocks):
            x = block.run(ops, x, layer, narrow=narrow if layer + 1 == len(self.blocks) else None)
            ops.mark_residual(x, layer + 1)
        return x

    def logits(self, ops: Lowering[V], narrow: Callable[[V], V] | None = None) -> V:
        wanted = ops.wanted_rows(self.final_states(ops, narrow))
        return ops.linear(wanted, self.head, norm=self.final_norm)


class HeadLowering(Lowering[V], Protocol[V]):
    """The further operations of a draft head."""

    def states(self, width: int) -> V:
        """The rows that the runtime passes in."""

    def emit(self, x: V, width: int) -> None:
        """Returns `x` to the runtime, beside the logits."""

    def columns(self, x: V, start: int, end: int) -> V: ...

    def join(self, *parts: V) -> V:
        """Side by side."""

    def normalize(self, x: V, norm: Norm) -> V: ...

    def add(self, x: V, y: V) -> V: ...

    def multiply(self, x: V, factor: V | float) -> V:
        """`factor` may be one column."""

    def silu(self, x: V) -> V: ...


class Network(Protocol):
    """An architecture or a draft head: whatever becomes a graph."""

    @property
    def name(self) -> str: ...

    @property
    def blocks(self) -> tuple[Block, ...]: ...

    @property
    def head(self) -> Matrix: ...

    @property
    def matrices(self) -> list[Matrix]: ...

    @property
    def norms(self) -> list[Norm]: ...

    def logits(self, ops: HeadLowering[V]) -> V: ...


def tensors_of(network: Network) -> list[Tensor]:
    """All that it reads from a checkpoint."""
    stacked = [tensor for matrix in network.matrices for tensor in matrix.parts + matrix.biases]
    return stacked + [norm.weight for norm in network.norms]
