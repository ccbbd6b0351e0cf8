"""A model's pass, as a flat list of calls to Draftline's operators. It suits any device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats


@dataclass(frozen=True, eq=False)
class Value:
    """A float32 matrix, with a row for each of the pass's tokens."""

    width: int
    wanted_only: bool = False
    """Or only for those that need logits."""


@dataclass(frozen=True, eq=False)
class Matrix:
    outputs: int
    inputs: int
    bits: int
    block: int
    read: Callable[[int, int], tuple[NDArray[np.uint8], Floats]]
    """The levels and the scales of the rows from one up to another, in MatMulNBits' layout."""
    uneven: bool = False
    """Whether its four-bit levels stand for kernel_format.UNEVEN_LEVELS."""

    @property
    def blocks(self) -> int:
        return -(-self.inputs // self.block)


@dataclass(frozen=True, eq=False)
class Rotation:
    frequencies: int
    tables: Callable[[int], tuple[Floats, Floats]]
    """The cosines and the sines of so many positions."""


@dataclass(frozen=True, eq=False)
class Gain:
    """Root-mean-square normalization."""

    values: Floats
    epsilon: float


@dataclass(frozen=True)
class Embed:
    y: Value
    table: Matrix


@dataclass(frozen=True)
class Linear:
    """y = residual + gate(bias + matrix * norm(x))"""

    y: Value
    x: Value
    matrix: Matrix
    norm: Gain | None = None
    bias: Floats | None = None
    residual: Value | None = None
    gate: int = 0
    """One of kernel_format.GATES. A gated matrix is its gate's rows, and then as many more."""


@dataclass(frozen=True)
class Attention:
    """It follows the Linear that gives `qkv`, and writes its rows to the cache."""

    y: Value
    qkv: Value
    layer: int
    heads: int
    scale: float
    rotation: Rotation | None = None
    query_norm: Gain | None = None
    key_norm: Gain | None = None
    window: int = 0
    sees_all: bool = False

    @property
    def epsilon(self) -> float:
        return next((norm.epsilon for norm in (self.query_norm, self.key_norm) if norm), 0.0)


@dataclass(frozen=True)
class Norm:
    """y = residual + norm(x)"""

    y: Value
    x: Value
    gain: Gain
    residual: Value | None = None


@dataclass(frozen=True)
class Elementwise:
    y: Value
    kind: Literal["add", "multiply", "silu"]
    a: Value
    b: Value | float = 0.0
    """It may have one column."""


@dataclass(frozen=True)
class Part:
    """Some columns of x, or of its wanted rows."""

    x: Value
    first: int
    width: int


@dataclass(frozen=True)
class Copy:
    """y is the parts, side by side."""

    y: Value
    parts: tuple[Part, ...]


Step = Embed | Linear | Attention | Norm | Elementwise | Copy


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    logits: Value
    hidden: Value | None = None
    states: Value | None = None
    """A head's input."""
    layers: int = 0
    kv_heads: int = 0
    head_dim: int = 0


def _operands(step: Step) -> list[Value]:
    fields = [part.x for part in step.parts] if isinstance(step, Copy) else vars(step).values()
    return [value for value in fields if isinstance(value, Value) and value is not step.y]


def with_spent_values(program: Program) -> Iterator[tuple[Step, list[Value]]]:
    """Each step, and the values that nothing reads after it."""
    last_reader = {value: step for step in program.steps for value in _operands(step)}
    results = (program.logits, program.hidden)
    for step in program.steps:
        values = dict.fromkeys(_operands(step))
        yield step, [v for v in values if last_reader[v] is step and v not in results]
