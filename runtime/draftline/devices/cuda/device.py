"""A model on the CUDA kernels. A pass is one graph launch and one wait."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from draftline.arrays import Floats
from draftline.devices.base import Limits, Logits, Output, Segment, Ticket
from draftline.devices.cuda.arguments import MOST_ROWS, MOST_SEGMENT_ROWS, TOP
from draftline.devices.cuda.kernels import Kernels
from draftline.devices.cuda.layout import Layout
from draftline.devices.cuda.pass_table import MOST_MOVES, PassTable
from draftline.devices.nvidia.driver import Gpu
from draftline.devices.nvidia.stream_owner import StreamOwner
from draftline.devices.nvidia.summary_logits import PassSummary
from draftline.devices.segments import check_segment, in_groups, split_outputs
from draftline.program.operands import Value, Weights
from draftline.program.program import PAGE, Program

_SUMMARY_WORDS = 2 * TOP + 2
"""A row's best ids, their logits, its log-sum-exp and its pick."""


class CudaDevice(StreamOwner):
    def __init__(
        self,
        gpu: Gpu,
        program: Program,
        weights: Weights,
        role: str,
        limits: Limits,
        folder: Path | None,
    ) -> None:
        """`folder` caches the cubin and the timings."""
        self.description = f"cuda, Draftline's kernels on {gpu.name} (SM {gpu.sm})"
        self.hidden_width = program.hidden.width if program.hidden else 0
        self.limits = limits
        self._program = program
        self._role = role
        self._moves: list[int] = []
        """Pairs of places in the cache. They run at the start of the next pass."""
        self._last_logits: Callable[[], _RowsOnDevice | None] = lambda: None
        self._in_flight: _Pass | None = None
        super().__init__(gpu, program.logits.width, partial(self._prepare, weights, folder))

    def submit(self, segments: Sequence[Segment]) -> Ticket:
        for segment in segments:
            check_segment(segment, self._program, self.limits, MOST_SEGMENT_ROWS)
        *earlier, last = in_groups(segments, MOST_ROWS)
        return self._launch(last, [out for group in earlier for out in self._launch(group).wait()])

    def commit(self, pages: Sequence[int], start: int, path: Sequence[int]) -> None:
        def place(row: int) -> int:
            return pages[(start + row) // PAGE] * PAGE + (start + row) % PAGE

        moved = [(row, depth) for depth, row in enumerate(path) if row != depth]
        self._move([place(row) for pair in moved for row in pair])

    def copy_page(self, source: int, to: int) -> None:
        self._move([page * PAGE + slot for slot in range(PAGE) for page in (source, to)])

    def _prepare(self, weights: Weights, folder: Path | None) -> None:
        stream, program = self._stream, self._program
        layout = Layout(program, stream.allocate, self.limits)
        self._buffers = layout.buffers
        self._table = PassTable(stream, self.limits.max_context)
        self._summaries = stream.pinned_rows(MOST_ROWS, _SUMMARY_WORDS)
        """The last kernel writes them here, which saves a copy."""
        self._hidden = stream.pinned_rows(MOST_ROWS, self.hidden_width)
        self._states = stream.pinned_rows(MOST_ROWS, program.states.width if program.states else 0)
        addresses = (self._table.address, self._summaries.ctypes.data)
        graphs = layout.graphs(self._gpu.multiprocessors, *addresses)
        kernels = Kernels(self._gpu, stream, folder, layout.definitions)
        layout.weights.upload(weights, stream)
        self._graphs = {}
        for rows, (tasks, launches) in graphs.items():
            self._table.upload([Segment.chain([0], 0, [0], [0])] * rows, [], [])
            stream.synchronize()
            self._graphs[rows] = tasks, kernels.capture(kernels.tuned(launches))

    def _move(self, places: list[int]) -> None:
        if len(self._moves) + len(places) > 2 * MOST_MOVES:
            self._launch([]).wait()
        self._moves += places

    def _launch(self, segments: Sequence[Segment], before: Sequence[Output] = ()) -> Ticket:
        self._activate()
        if self._in_flight:  # its results lie where this pass will write
            self._in_flight.wait()
        if earlier := self._last_logits():
            earlier.fetch_all()
        stream, program = self._stream, self._program
        rows = sum(len(segment.tokens) for segment in segments)
        states = [each.states for each in segments if each.states is not None and program.states]
        if states:
            np.concatenate(states, out=self._states[:rows])
        tasks, replay = self._graphs[next(most for most in self._graphs if rows <= most)]
        self._table.upload(segments, tasks.words(segments), self._moves)
        self._moves = []
        if states:
            stream.upload(self._address(program.states), self._states[:rows])
        replay()
        if rows and program.hidden:
            stream.download(self._hidden[:rows], self._address(program.hidden))
        self._in_flight = _Pass(cache(lambda: [*before, *self._collect(segments, rows)]))
        return self._in_flight

    def _collect(self, segments: Sequence[Segment], rows: int) -> list[Output]:
        self._in_flight = None
        self._activate()
        self._stream.synchronize()
        logits = self._summarized(sum(len(segment.wanted) for segment in segments))
        return split_outputs(segments, logits, self._hidden[:rows].copy())

    def _summarized(self, count: int) -> Sequence[Logits]:
        floats, top = self._summaries[:count].copy(), min(TOP, self.vocab_size)
        fetch_row = partial(self._fetch_row, self._address(self._program.logits))
        integers, whole = floats.view(np.int32), _RowsOnDevice(fetch_row, count)
        self._last_logits = weakref.ref(whole)
        summary = PassSummary(
            integers[:, :top].astype(np.intp),
            floats[:, TOP : TOP + top],
            floats[:, -2].tolist(),
            whole.fetch,
            self._role,
            picks=integers[:, -1].tolist(),
        )
        return summary.rows(range(count))

    def _address(self, value: Value | None) -> int:
        return self._buffers.values[value] if value else 0


class _Pass(NamedTuple):
    wait: Callable[[], list[Output]]


class _RowsOnDevice:
    """A pass's logits. If anything still holds them at the next pass, they move to the host."""

    def __init__(self, download: Callable[[int], Floats], count: int) -> None:
        self._download = download
        self._count = count
        self._rows: dict[int, Floats] = {}

    def fetch(self, row: int) -> Floats:
        if row not in self._rows:
            self._rows[row] = self._download(row)
        return self._rows[row]

    def fetch_all(self) -> None:
        for row in range(self._count):
            self.fetch(row)
