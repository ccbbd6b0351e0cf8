"""A model's pass, as a flat list of calls to Draftline's operators. It suits any device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.bundle.manifest import CacheShape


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
    experts: int = 1
    """Each has so many outputs, and `read` counts their rows together."""

    @property
    def blocks(self) -> int:
        return -(-self.inputs // self.block)


@dataclass(frozen=True, eq=False)
class Rotation:
    frequencies: int
    tables: Callable[[int], tuple[Floats, Floats]]
    """The cosines and the sines of so many positions."""
    query_angles: bool = False
    """Whether they have a second row for each position, which is the queries'."""

    @property
    def width(self) -> int:
        return self.frequencies * (1 + self.query_angles)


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
class Gathered:
    """A Linear by each expert of a row's routes, side by side, or without them one in float32."""

    y: Value
    x: Value
    matrix: Matrix
    routes: Value | None = None
    bias: Floats | None = None
    residual: Value | None = None
    gate: int = 0

    @property
    def count(self) -> int:
        return self.routes.width // 2 if self.routes else 1

    @property
    def choices_per_input(self) -> int:
        """x has one input for a row, or one for each route."""
        return self.count * self.matrix.inputs // self.x.width


@dataclass(frozen=True)
class Attention:
    """It writes its rows to a layer of one of the caches."""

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
    cache: int = 0
    window_from_last: bool = False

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
    groups: int = 1


@dataclass(frozen=True)
class RowOperation:
    y: Value
    kind: str
    """One of kernel_format.ROW_OPERATIONS."""
    x: Value
    other: Value | None = None
    residual: Value | None = None
    scales: Floats | None = None
    factor: float = 0.0


@dataclass(frozen=True)
class Convolution:
    """As runtime/kernels/recurrence.h describes it and the next."""

    y: Value
    x: Value
    state_at: int
    log_at: int
    weights: Floats
    bias: Floats | None = None
    gate: int = 0


@dataclass(frozen=True)
class DeltaRule:
    y: Value
    qkv: Value
    state_at: int
    log_at: int
    gates: Value
    rates: Floats
    step_bias: Floats
    scale: float
    epsilon: float
    key_heads: int
    key_dim: int

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """In the kernels' order."""
        return self.key_heads, len(self.rates), self.key_dim, self.y.width // len(self.rates)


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


Step = (
    Embed
    | Linear
    | Gathered
    | Attention
    | Norm
    | RowOperation
    | Convolution
    | DeltaRule
    | Elementwise
    | Copy
)


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    logits: Value
    hidden: Value | None = None
    states: Value | None = None
    """A head's input."""
    caches: Sequence[CacheShape] = ()
    state_size: int = 0
    log_size: int = 0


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
