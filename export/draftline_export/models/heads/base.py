"""What the descriptions of all draft heads share."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from draftline.arrays import Floats
from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.tensors import SourceMatrix, Tensor
from draftline_export.models.layers import NormSpec, Operators, V
from draftline_export.models.network import Architecture, Network

Shapes = Mapping[str, tuple[int, ...]]

OFFSETS = "d2t"
"""The tensor that gives a draft vocabulary: row i of the logits is the token i + d2t[i]."""
ORDERING = "masked_embedding.token_ordering"
"""Another, which lists each row's token."""

# A raw residual stream can exceed float16, which a GPU multiplies in.
_HEADROOM = 16.0


@dataclass(frozen=True, kw_only=True)
class Borrowed(Tensor):
    """One of the target's tensors."""

    whole: Tensor
    trimmed: bool = False
    """Only the draft vocabulary's rows."""


@dataclass(frozen=True, kw_only=True)
class Reordered(Tensor):
    """One of the head's own, with its rows in the order of the draft vocabulary."""

    whole: Tensor


@dataclass(frozen=True)
class Setting:
    """All that a head is described from."""

    config: Config
    shapes: Shapes
    target: Architecture
    context: int | None
    """The max_context that was asked for, if any."""
    max_draft: int

    @property
    def hidden(self) -> int:
        return self.target.embedding.inputs

    @property
    def outputs(self) -> int:
        return self.shapes[OFFSETS][0] if OFFSETS in self.shapes else self.target.head.outputs

    def embedding(self, name: str, width: int | None = None) -> SourceMatrix:
        """The head's own table if it has one, and else the target's."""
        table = self.target.embedding
        if f"{name}.weight" in self.shapes or width not in (None, self.hidden):
            return matrix(name, table.outputs, width or self.hidden, sensitive=True)
        return _borrow(table, table.outputs)

    def output(self, name: str, width: int | None = None) -> SourceMatrix:
        """The head's own output matrix if it has one, and else the target's."""
        if f"{name}.weight" in self.shapes or width not in (None, self.hidden):
            return matrix(name, self.outputs, width or self.hidden, sensitive=True)
        return _borrow(self.target.head, self.outputs, trimmed=OFFSETS in self.shapes)

    def final_norm(self) -> NormSpec:
        return borrowed_norm(self.target.final_norm)

    def taps(self, section: Config, key: str, *, at_inputs: bool = False) -> tuple[int, ...]:
        """For a config's list of the target's layers whose outputs, or inputs, are read."""
        listed, layers = section.values.get(key), len(self.target.blocks)
        if not (isinstance(listed, list) and listed):
            raise section.error(f"'{key}' must be a list of the target's layers")
        ids = section.items(key, int, len(listed))
        if outside := [layer for layer in ids if not -1 <= layer - at_inputs < layers]:
            raise section.error(
                f"this head was made for another target: {key} names layer {outside[0]}, and "
                f"the target's are 0 to {layers - 1}"
            )
        return tuple(layer + 1 - at_inputs for layer in ids)


@dataclass(frozen=True, kw_only=True)
class Head(Network):
    kind: ClassVar[str]
    taps: tuple[int, ...]
    """The depths at which it reads the target's residual stream."""
    depth: int
    """The most tokens that it drafts in a row."""
    own_columns: int = 0
    """How many follow the target's states in an input row."""
    hidden: int = field(repr=False)

    @property
    def tapped_columns(self) -> int:
        return len(self.taps) * self.hidden

    @abstractmethod
    def example(self, tokens: list[int], states: Floats) -> tuple[list[int], Floats]:
        """A pass as its drafter would make it, from a text and the target's states for that."""

    def inputs(self, ops: Operators[V]) -> tuple[V, V]:
        """The target's states, and the head's own columns."""
        width = self.tapped_columns + self.own_columns
        rows = ops.states(width)
        return ops.columns(rows, 0, self.tapped_columns), ops.columns(
            rows, self.tapped_columns, width
        )


def matrix(
    name: str, outputs: int, inputs: int, *, bias: bool = False, sensitive: bool = False
) -> SourceMatrix:
    biases = (Tensor(f"{name}.bias", (outputs,)),) if bias else ()
    return SourceMatrix(name, (Tensor(f"{name}.weight", (outputs, inputs)),), biases, sensitive)


def project_residuals(ops: Operators[V], states: V, projection: SourceMatrix) -> V:
    return ops.multiply(ops.linear(ops.multiply(states, 1 / _HEADROOM), projection), _HEADROOM)


def borrowed(tensor: Tensor) -> Borrowed:
    return Borrowed(f"target.{tensor.name}", tensor.shape, whole=tensor)


def borrowed_norm(norm: NormSpec) -> NormSpec:
    return replace(norm, weight=borrowed(norm.weight))


def _borrow(table: SourceMatrix, rows: int, trimmed: bool = False) -> SourceMatrix:
    whole, name = table.parts[0], f"target.{table.name}{'.trimmed' if trimmed else ''}"
    part = Borrowed(name, (rows, table.inputs), whole=whole, trimmed=trimmed)
    return SourceMatrix(name, (part,), sensitive=True)
