"""Turns a program into kernel launches.

A product needs its input quantized. With few rows its own blocks do that, which leaves five
launches in a layer. With more, the launch before does, or one in between: at most seven.
"""

import ctypes
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from draftline.backends.cpu import structures
from draftline.backends.gpu_kernels import arguments
from draftline.backends.gpu_kernels.arguments import (
    ATTENTION_SPAN,
    ELEMENTWISE_KINDS,
    MOST_OWN_LEVELS,
    MOST_ROWS,
    MOVE_THREADS,
    QUANTIZING,
    ROW_THREADS,
    TILES,
    UNIT,
    WARP,
    gathered_kernel,
    linear_kernel,
    wide_shared_bytes,
)
from draftline.backends.gpu_kernels.attention_tasks import AttentionTasks
from draftline.backends.gpu_kernels.buffers import DeviceBuffers
from draftline.backends.gpu_kernels.weights import DeviceWeights, panel_count
from draftline.bundle.kernel_format import ROW_OPERATIONS
from draftline.bundle.program import (
    Attention,
    Convolution,
    Copy,
    DeltaRule,
    Elementwise,
    Embed,
    Gathered,
    Linear,
    Norm,
    Program,
    RowOperation,
    Step,
    Value,
)
from draftline.errors import DeviceError

_TILE_ROWS = 8


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    threads: int
    argument: ctypes.Structure
    shared_bytes: int = 0
    specialization: str = ""

    @property
    def function(self) -> str:
        return f"{self.kernel}__{self.specialization}"


class Launches:
    """For passes of at most `rows`. Blocks that have no rows of a pass return at once."""

    def __init__(
        self,
        program: Program,
        weights: DeviceWeights,
        buffers: DeviceBuffers,
        table: int,
        tasks: AttentionTasks,
        rows: int,
    ) -> None:
        self._program = program
        self._weights = weights
        self._buffers = buffers
        self._table = table
        self._tasks = tasks
        self._rows = rows
        self._tiles = next((tiles for tiles in TILES if rows <= _TILE_ROWS * tiles), TILES[-1])
        self._products = products = [step for step in program.steps if isinstance(step, Linear)]
        self._inputs = {step.y: buffers.quantized[n % 2] for n, step in enumerate(products)}

    def in_order(self, summaries: int) -> list[Launch]:
        """The last one writes each wanted row's summary to that address."""
        program, table, steps = self._program, self._table, self._program.steps
        launches, each_row = [], (self._rows, 1)
        for group, cache in enumerate(program.caches):
            grid = (cache.layers * cache.kv_heads, 1)
            moves = arguments.Moves(table, self._buffers.cache(group, 0))
            launches.append(Launch("move_rows", grid, MOVE_THREADS, moves))
        for before, step, after in zip_longest([None, *steps[:-1]], steps, steps[1:]):
            if isinstance(step, Linear) and not (
                self._quantizes(step) or self._prepares(before, step)
            ):
                x, kind = self._address(step.x), step.x.wanted_only
                quantize = arguments.Normalize(
                    table, self._quantized(step), x, width=step.x.width, row_kind=kind
                )
                launches.append(Launch("normalize", each_row, ROW_THREADS, quantize))
            launches += self._launches_of(step, after)
        logits = self._address(program.logits)
        summarize = arguments.Summarize(table, logits, summaries, program.logits.width)
        return [*launches, Launch("summarize", each_row, ROW_THREADS, summarize)]

    def _quantizes(self, product: Linear) -> bool:
        """Whether its blocks quantize its input themselves."""
        inputs = product.x.width + -product.x.width % UNIT
        return self._rows <= _TILE_ROWS and self._rows * inputs <= MOST_OWN_LEVELS

    def _prepares(self, step: Step | None, product: Linear) -> bool:
        """Whether the launch of `step` quantizes the input of the `product` that follows it."""
        if step is None or step.y is not product.x or self._quantizes(product):
            return False
        # A norm needs a whole row, which only Norm's blocks have.
        if isinstance(step, Norm):
            return step.groups == 1
        return isinstance(step, Linear | Attention) and not product.norm

    def _launches_of(self, step: Step, after: Step | None) -> Iterator[Launch]:
        table, y = self._table, self._address(step.y)
        prepared = arguments.Quantized()
        if isinstance(after, Linear) and self._prepares(step, after):
            prepared = self._quantized(after)
        match step:
            case Embed():
                embed = arguments.Embed(table, self._weights.matrix(step.table), y)
                yield self._by_columns("embed", embed, step.y.width)
            case Linear():
                yield self._product(step, prepared)
            case Attention():
                yield self._attention(step, prepared)
            case Norm():
                normalize = arguments.Normalize(
                    *(table, prepared, self._address(step.x), self._weights.vector(step.gain)),
                    *(self._address(step.residual), y, step.gain.epsilon),
                    *(step.y.width // step.groups, step.y.wanted_only, step.groups),
                )
                yield Launch("normalize", (self._rows, step.groups), ROW_THREADS, normalize)
            case Gathered():
                yield self._gathered(step)
            case RowOperation():
                yield self._row_operation(step)
            case Convolution() | DeltaRule():
                yield self._recurrent(step)
            case Elementwise():
                operation = self._elementwise(step.y, step.a, step.kind)
                if isinstance(step.b, Value):
                    operation.b, operation.b_width = self._address(step.b), step.b.width
                else:
                    operation.factor = step.b
                yield self._by_columns("elementwise", operation, step.y.width)
            case Copy():
                for part in step.parts:
                    copy = self._elementwise(step.y, part.x, "copy")
                    copy.a, copy.y, copy.width = copy.a + 4 * part.first, y, part.width
                    y += 4 * part.width
                    yield self._by_columns("elementwise", copy, part.width)

    def _by_columns(self, kernel: str, argument: ctypes.Structure, width: int) -> Launch:
        return Launch(kernel, (self._rows, -(-width // ROW_THREADS)), ROW_THREADS, argument)

    def _product(self, step: Linear, prepared: arguments.Quantized) -> Launch:
        """With a warp for each panel, until it is tuned."""
        product = arguments.Linear(
            self._table,
            self._weights.matrix(step.matrix, step.gate),
            self._quantized(step),
            prepared,
            unquantized_x=self._address(step.x),
            bias=self._weights.vector(step.bias),
            residual=self._address(step.residual),
            y=self._address(step.y),
            counters=self._buffers.counters,
            row_kind=step.y.wanted_only,
            panels_in_a_block=1,
        )
        tiles = self._tiles
        variant = QUANTIZING if self._quantizes(step) else f"tiles{tiles}"
        # Row groups come first, so that those of one panel run together and share it through L2.
        grid = (-(-self._rows // (_TILE_ROWS * tiles)), panel_count(step.matrix))
        kernel = linear_kernel(step.matrix.bits, step.matrix.block, variant)
        is_wide = tiles == TILES[-1]
        shared_bytes = wide_shared_bytes(step.matrix.bits, step.matrix.block, 1) if is_wide else 0
        return Launch(kernel, grid, WARP, product, shared_bytes)

    def _gathered(self, step: Gathered) -> Launch:
        matrix, inputs = step.matrix, step.matrix.inputs + -step.matrix.inputs % UNIT
        fitting = [n for n in (2, 4, 8) if matrix.bits == 32 or n * inputs <= MOST_OWN_LEVELS]
        if not fitting:
            raise DeviceError(
                f"the GPU kernels take experts of up to {MOST_OWN_LEVELS // 2} inputs, and these "
                f"have {matrix.inputs}; run the bundle on the CPU"
            )
        product = arguments.Linear(
            self._table,
            self._weights.matrix(matrix, step.gate),
            arguments.Quantized(rows=fitting[-1]),
            unquantized_x=self._address(step.x),
            bias=self._weights.vector(step.bias),
            residual=self._address(step.residual),
            y=self._address(step.y),
            row_kind=step.y.wanted_only,
        )
        routing = (self._address(step.routes), matrix.experts, step.count, step.choices_per_input)
        choices, tiles = self._rows * step.count, -(-self._rows // fitting[-1])
        blocks = min(matrix.experts, choices) if step.routes else tiles
        grid = (blocks, -(-panel_count(matrix) * WARP // ROW_THREADS))
        kernel = gathered_kernel(matrix.bits, matrix.block)
        return Launch(kernel, grid, ROW_THREADS, arguments.Gathered(product, *routing))

    def _row_operation(self, step: RowOperation) -> Launch:
        operation = arguments.RowOperation(
            *(self._table, *map(self._address, (step.x, step.other, step.residual))),
            *(self._weights.vector(step.scales), self._address(step.y), step.factor),
            *(ROW_OPERATIONS.index(step.kind), step.x.width, step.other.width if step.other else 0),
            *(step.y.width, step.y.wanted_only),
        )
        width = 1 if step.kind.startswith("route") else step.y.width
        return self._by_columns("operate_on_rows", operation, width)

    def _recurrent(self, step: Convolution | DeltaRule) -> Launch:
        """Each row may be a segment."""
        slots, y = self._buffers.slots(step.state_at, step.log_at), self._address(step.y)
        if isinstance(step, Convolution):
            arrays = (self._address(step.x), *map(self._weights.vector, (step.weights, step.bias)))
            shape = (step.x.width, len(step.weights), step.gate)
            layer = structures.Convolution(slots, *arrays, y, *shape)
            return self._by_columns(
                "convolve", arguments.Convolving(self._table, layer), step.y.width
            )
        rule = structures.DeltaRule(
            *(slots, self._address(step.qkv), self._address(step.gates)),
            *map(self._weights.vector, (step.rates, step.step_bias)),
            *(y, step.scale, step.epsilon, *step.sizes),
        )
        argument = arguments.Recurring(self._table, rule)
        return Launch("apply_delta_rule", (self._rows, rule.heads), rule.value_dim, argument)

    def _attention(self, step: Attention, prepared: arguments.Quantized) -> Launch:
        buffers, tasks = self._buffers, self._tasks
        attend = arguments.Attention(
            *(self._table, self._heads(step), prepared),
            *(self._address(step.qkv), self._address(step.y), buffers.span_results),
            *(buffers.counters, buffers.span_counters, tasks.tile_heads, tasks.span_slots),
        )
        grid = (step.heads // tasks.tile_heads, tasks.at_once)
        return Launch(tasks.kernel, grid, ATTENTION_SPAN, attend, tasks.shared_bytes)

    def _elementwise(self, y: Value, a: Value, kind: str) -> arguments.Elementwise:
        return arguments.Elementwise(
            self._table,
            a=self._address(a),
            y=self._address(y),
            kind=ELEMENTWISE_KINDS.index(kind),
            width=y.width,
            a_width=a.width,
            y_width=y.width,
            row_kind=y.wanted_only,
            selects=y.wanted_only and not a.wanted_only,
        )

    def _quantized(self, step: Linear) -> arguments.Quantized:
        matrix, norm = step.matrix, step.norm
        # Graphs whose products have as many tiles share their layout, and so their kernels.
        room = MOST_ROWS if self._tiles == TILES[-1] else _TILE_ROWS * self._tiles
        return arguments.Quantized(
            *self._inputs[step.y],
            *(self._weights.vector(norm), norm.epsilon if norm else 0),
            *(matrix.inputs, matrix.block, self._rows if self._quantizes(step) else room),
        )

    def _heads(self, step: Attention) -> arguments.Heads:
        heads = self._buffers.cache(step.cache, step.layer)
        heads.heads, heads.window, heads.sees_all = step.heads, step.window, step.sees_all
        heads.window_from_last = step.window_from_last
        heads.scale, heads.epsilon = step.scale, step.epsilon
        heads.query_norm = self._weights.vector(step.query_norm)
        heads.key_norm = self._weights.vector(step.key_norm)
        if step.rotation:
            heads.cos, heads.sin = self._weights.rotations[step.rotation]
            heads.frequencies = step.rotation.frequencies
            heads.query_angles = step.rotation.query_angles
        return heads

    def _address(self, value: Value | None) -> int:
        return self._buffers.values[value] if value else 0
