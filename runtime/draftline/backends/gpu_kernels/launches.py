"""Turns a program into kernel launches.

A product needs its input quantized, and attention needs its keys in the cache. Wherever it can, the
launch before does that as its blocks finish, which leaves seven launches in a layer.
"""

import ctypes
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from draftline.backends.gpu_kernels import arguments
from draftline.backends.gpu_kernels.arguments import (
    ATTENTION_THREADS,
    ELEMENTWISE_KINDS,
    MOVE_THREADS,
    ROW_THREADS,
    TILES,
    WARP,
    attention_kernel,
    linear_kernel,
)
from draftline.backends.gpu_kernels.buffers import DeviceBuffers
from draftline.backends.gpu_kernels.weights import DeviceWeights, panel_count
from draftline.bundle.program import (
    Attention,
    Copy,
    Elementwise,
    Embed,
    Linear,
    Norm,
    Program,
    Step,
    Value,
)

_MOST_ATTENTION_TILES = 16
_COLUMNS_IN_A_BLOCK = 8 * ROW_THREADS


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    threads: int
    argument: ctypes.Structure


class Launches:
    def __init__(
        self, program: Program, weights: DeviceWeights, buffers: DeviceBuffers, table: int
    ) -> None:
        self._program = program
        self._weights = weights
        self._buffers = buffers
        self._table = table
        products = [step for step in program.steps if isinstance(step, Linear)]
        self._inputs = {step.y: buffers.quantized[n % 2] for n, step in enumerate(products)}

    def for_rows(self, rows: int) -> list[Launch]:
        """For a pass of at most `rows`. Blocks that have no rows of the pass return at once."""
        program, table, steps = self._program, self._table, self._program.steps
        launches = []
        if program.layers:
            grid, moves = (
                (program.layers * program.kv_heads, 1),
                arguments.Moves(table, self._cache(0)),
            )
            launches.append(Launch("move_rows", grid, MOVE_THREADS, moves))
        for before, step, after in zip_longest([None, *steps[:-1]], steps, steps[1:]):
            if isinstance(step, Linear) and not _prepares(before, step):
                x, kind = self._address(step.x), step.x.wanted_only
                quantize = arguments.Normalize(
                    table, self._quantized(step), x, width=step.x.width, row_kind=kind
                )
                launches.append(Launch("normalize", (rows, 1), ROW_THREADS, quantize))
            launches += self._launches_of(step, after, rows)
        logits, summaries = self._address(program.logits), self._buffers.summaries
        summarize = arguments.Summarize(table, logits, summaries, program.logits.width)
        return [*launches, Launch("summarize", (rows, 1), ROW_THREADS, summarize)]

    def _launches_of(self, step: Step, after: Step | None, rows: int) -> Iterator[Launch]:
        table, y, counters = self._table, self._address(step.y), self._buffers.counters
        prepared = arguments.Quantized()
        if isinstance(after, Linear) and _prepares(step, after):
            prepared = self._quantized(after)
        match step:
            case Embed():
                embed = arguments.Embed(table, self._weights.matrix(step.table), y)
                yield Launch("embed", (rows, 1), ROW_THREADS, embed)
            case Linear():
                yield self._product(step, after, prepared, rows)
            case Attention():
                qkv, grid = self._address(step.qkv), (step.heads, min(rows, _MOST_ATTENTION_TILES))
                attend = arguments.Attention(table, self._heads(step), prepared, qkv, y, counters)
                kernel = attention_kernel(self._program.head_dim)
                yield Launch(kernel, grid, ATTENTION_THREADS, attend)
            case Norm():
                normalize = arguments.Normalize(
                    *(table, prepared, self._address(step.x), self._weights.vector(step.gain)),
                    *(self._address(step.residual), y, step.gain.epsilon),
                    *(step.y.width, step.y.wanted_only),
                )
                yield Launch("normalize", (rows, 1), ROW_THREADS, normalize)
            case Elementwise():
                operation = self._elementwise(step.y, step.a, step.kind)
                if isinstance(step.b, Value):
                    operation.b, operation.b_width = self._address(step.b), step.b.width
                else:
                    operation.factor = step.b
                yield _elementwise_launch(operation, rows)
            case Copy():
                for part in step.parts:
                    copy = self._elementwise(step.y, part.x, "copy")
                    copy.a, copy.y, copy.width = copy.a + 4 * part.first, y, part.width
                    y += 4 * part.width
                    yield _elementwise_launch(copy, rows)

    def _product(
        self, step: Linear, after: Step | None, prepared: arguments.Quantized, rows: int
    ) -> Launch:
        product = arguments.Linear(
            self._table,
            self._weights.matrix(step.matrix, step.gate),
            self._quantized(step),
            prepared,
            self._heads(after) if isinstance(after, Attention) else arguments.Heads(),
            self._weights.vector(step.bias),
            self._address(step.residual),
            self._address(step.y),
            self._buffers.counters,
            step.y.wanted_only,
        )
        tiles = next((tiles for tiles in TILES if rows <= 8 * tiles), TILES[-1])
        # Row groups come first, so that those of one panel run together and share it through L2.
        grid = (-(-rows // (8 * tiles)), panel_count(step.matrix))
        return Launch(
            linear_kernel(step.matrix.bits, step.matrix.block, tiles), grid, WARP, product
        )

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
        return arguments.Quantized(
            *self._inputs[step.y],
            *(self._weights.vector(norm), norm.epsilon if norm else 0),
            *(matrix.inputs, matrix.bits, matrix.block),
        )

    def _cache(self, layer: int) -> arguments.Heads:
        buffers, program = self._buffers, self._program
        return arguments.Heads(
            keys=buffers.keys + layer * buffers.layer_bytes,
            values=buffers.cached_values + layer * buffers.layer_bytes,
            kv_heads=program.kv_heads,
            dim=program.head_dim,
            cache_pages=buffers.page_count,
        )

    def _heads(self, step: Attention) -> arguments.Heads:
        heads = self._cache(step.layer)
        heads.heads, heads.window, heads.sees_all = step.heads, step.window, step.sees_all
        heads.scale, heads.epsilon = step.scale, step.epsilon
        heads.query_norm = self._weights.vector(step.query_norm)
        heads.key_norm = self._weights.vector(step.key_norm)
        if step.rotation:
            heads.cos, heads.sin = self._weights.rotations[step.rotation]
            heads.frequencies = step.rotation.frequencies
        return heads

    def _address(self, value: Value | None) -> int:
        return self._buffers.values[value] if value else 0


def _prepares(step: Step | None, product: Linear) -> bool:
    """Whether the launch of `step` quantizes the input of the `product` that follows it."""
    if step is None or step.y is not product.x:
        return False
    # A norm needs a whole row, which only Norm's blocks have.
    return isinstance(step, Norm) or (isinstance(step, Linear | Attention) and not product.norm)


def _elementwise_launch(operation: arguments.Elementwise, rows: int) -> Launch:
    grid = (rows, -(-operation.width // _COLUMNS_IN_A_BLOCK))
    return Launch("elementwise", grid, ROW_THREADS, operation)
