"""Divides a pass's attention among blocks, as runtime/kernels/cuda/attention.cuh expects."""

from collections.abc import Sequence
from math import gcd

from draftline.devices.base import Segment
from draftline.devices.cuda.arguments import (
    ALL_SPANS,
    ATTENTION_COLUMNS,
    ATTENTION_SPAN,
    MOST_ROWS,
    MOST_SEGMENT_ROWS,
    TILE_QUERIES,
)
from draftline.program.program import PAGE, Program
from draftline.program.steps import Attention

SPAN_RESULT_BYTES = 1 << 24
"""Room for the results of spans that have blocks of their own."""
MOST_TASKS = 8 * MOST_ROWS
_BLOCKS_ON_AN_SM = 2
_NARROW_ROWS = 16


class AttentionTasks:
    """For passes of at most `rows`."""

    def __init__(self, program: Program, rows: int, multiprocessors: int) -> None:
        steps, caches = program.steps_of(Attention), program.caches
        heads = [step.heads for step in steps]
        group = gcd(*(step.heads // step.kv_heads for step in steps))
        dim = max((cache.head_dim for cache in caches), default=0)
        # Larger tiles do more with each value, but wide heads leave no shared memory for them.
        queries = TILE_QUERIES[rows > _NARROW_ROWS and dim <= 256]
        self.kernel = f"attention_queries{queries}"
        self.tile_heads = max(n for n in range(1, TILE_QUERIES[0] + 1) if group % n == 0)
        self.span_slots = ATTENTION_SPAN + (PAGE if rows <= PAGE else MOST_SEGMENT_ROWS)
        padded_dim = dim + -dim % ATTENTION_COLUMNS
        for_a_query = 4 * (self.span_slots + padded_dim) + MOST_SEGMENT_ROWS
        self.shared_bytes = 2 * ATTENTION_COLUMNS * self.span_slots + queries * for_a_query

        self._tile_rows = queries // self.tile_heads
        blocks_in_a_task = max(heads, default=0) // self.tile_heads or 1
        self.at_once = max(1, _BLOCKS_ON_AN_SM * multiprocessors // blocks_in_a_task)
        """The tasks that fill the GPU."""
        result_bytes = 4 * blocks_in_a_task * queries * (dim + 2)
        self._most_spans = min(MOST_TASKS, SPAN_RESULT_BYTES // result_bytes)

    def words(self, segments: Sequence[Segment]) -> list[int]:
        """Each task's first row and span. Tiles too few to fill the GPU are split by span."""
        tiles: list[tuple[int, int]] = []
        first_row = 0
        for segment in segments:
            count = len(segment.tokens)
            spans = -(-(segment.start + count) // ATTENTION_SPAN)
            tiles += [(row, spans) for row in range(first_row, first_row + count, self._tile_rows)]
            first_row += count
        if len(tiles) < self.at_once and sum(spans for _, spans in tiles) <= self._most_spans:
            return [word for row, spans in tiles for span in range(spans) for word in (row, span)]
        return [word for row, _ in tiles for word in (row, ALL_SPANS)]
