"""A model on the CUDA kernels. A pass is one graph launch and one wait."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from draftline.arrays import Floats
from draftline.backends.base import Logits, Output, Segment
from draftline.backends.gpu.driver import Gpu
from draftline.backends.gpu.stream import CudaStream
from draftline.backends.gpu.summary_logits import PassSummary
from draftline.backends.gpu_kernels.arguments import MOST_ROWS, MOST_SEGMENT_ROWS, TOP
from draftline.backends.gpu_kernels.buffers import Sizes
from draftline.backends.gpu_kernels.kernels import Kernels
from draftline.backends.gpu_kernels.layout import Layout
from draftline.backends.gpu_kernels.pass_table import MOST_MOVES, PassTable
from draftline.backends.history import check_history
from draftline.bundle.kernel_format import PAGE
from draftline.bundle.program import Embed, Program, Value
from draftline.errors import DeviceError

_SUMMARY_WORDS = 2 * TOP + 2
"""A row's best ids, their logits, its log-sum-exp and its pick."""


class GpuKernelBackend:
    is_paged = supports_trees = True
    page_size = PAGE
    prefill_chunk = MOST_SEGMENT_ROWS

    def __init__(
        self, gpu: Gpu, program: Program, role: str, sizes: Sizes, folder: Path | None
    ) -> None:
        """`folder` caches the cubin and the timings."""
        self.description = f"cuda, Draftline's kernels on {gpu.name} (SM {gpu.sm})"
        self.vocab_size = program.logits.width
        self.hidden_width = program.hidden.width if program.hidden else 0
        self.max_context = sizes.max_context
        self.page_count = sizes.page_count
        self.max_rows = sizes.max_rows
        self.recurrent_slots = sizes.recurrent_slots
        self._gpu = gpu
        self._program = program
        self._role = role
        tables = [step.table.outputs for step in program.steps if isinstance(step, Embed)]
        self._token_count = min(tables, default=1 << 31)
        self._moves: list[int] = []
        """Pairs of places in the cache. They run at the start of the next pass."""
        self._last_logits: Callable[[], _RowsOnDevice | None] = lambda: None
        self._stream = CudaStream(gpu)
        self._release = weakref.finalize(self, self._stream.close)  # even if nobody closes it
        self._release.atexit = False
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._prepare(sizes, folder)
            on_failure.pop_all()

    def forward(self, segments: Sequence[Segment]) -> list[Output]:
        for segment in segments:
            self._check(segment)
        return [output for group in _groups(segments) for output in self._run(group)]

    def commit(self, pages: Sequence[int], start: int, path: Sequence[int]) -> None:
        def place(row: int) -> int:
            return pages[(start + row) // PAGE] * PAGE + (start + row) % PAGE

        moved = [(row, depth) for depth, row in enumerate(path) if row != depth]
        self._move([place(row) for pair in moved for row in pair])

    def copy_page(self, source: int, to: int) -> None:
        self._move([page * PAGE + slot for slot in range(PAGE) for page in (source, to)])

    def close(self) -> None:
        self._release()

    def _prepare(self, sizes: Sizes, folder: Path | None) -> None:
        stream, program = self._stream, self._program
        layout = Layout(program, stream.allocate, sizes)
        self._buffers = layout.buffers
        self._table = PassTable(stream, self.max_context)
        self._summaries = self._pinned_rows(MOST_ROWS, _SUMMARY_WORDS)
        """The last kernel writes them here, which saves a copy."""
        self._logits_row = self._pinned_rows(1, self.vocab_size)[0]
        self._hidden = self._pinned_rows(MOST_ROWS, self.hidden_width)
        self._states = self._pinned_rows(MOST_ROWS, program.states.width if program.states else 0)
        addresses = (self._table.address, self._summaries.ctypes.data)
        graphs = layout.graphs(self._gpu.multiprocessors, *addresses)
        kernels = Kernels(self._gpu, stream, folder, layout.definitions)
        layout.weights.upload(stream)
        self._graphs = {}
        for rows, (tasks, launches) in graphs.items():
            self._table.upload([Segment.chain([0], 0, [0], [0])] * rows, [], [])
            stream.synchronize()
            self._graphs[rows] = tasks, kernels.capture(kernels.tuned(launches))

    def _pinned_rows(self, rows: int, width: int) -> Floats:
        content = self._stream.allocate_pinned(4 * rows * width) if width else b""
        values: Floats = np.frombuffer(content, np.float32).reshape(rows, width)
        return values

    def _check(self, segment: Segment) -> None:
        """A kernel that strays ends the process's use of the GPU, so nothing is left to it."""
        tokens, rows, end = segment.tokens, len(segment.tokens), segment.start + len(segment.tokens)
        if not 0 < rows <= MOST_SEGMENT_ROWS:
            raise ValueError(f"a segment can't have {rows} rows")
        if min(tokens) < 0 or max(tokens) >= self._token_count:
            raise ValueError(f"the {self._role} model has no such token")
        if segment.wanted and not 0 <= min(segment.wanted) <= max(segment.wanted) < rows:
            raise ValueError("a wanted row is not in its segment")
        if self._program.caches and not (
            rows <= end <= min(self.max_context, PAGE * len(segment.pages))
            and 0 <= min(segment.pages) <= max(segment.pages) < self.page_count
        ):
            raise ValueError("a segment does not fit in its pages")
        if self._program.log_size:
            check_history(segment, self.recurrent_slots, self.max_rows)

    def _move(self, places: list[int]) -> None:
        if len(self._moves) + len(places) > 2 * MOST_MOVES:
            self._run([])
        self._moves += places

    def _run(self, segments: Sequence[Segment]) -> list[Output]:
        self._activate()
        if earlier := self._last_logits():
            earlier.fetch_all()
        stream, program = self._stream, self._program
        rows = sum(len(segment.tokens) for segment in segments)
        wanted = sum(len(segment.wanted) for segment in segments)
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
        stream.synchronize()

        logits, hidden, outputs = self._summarized(wanted), self._hidden[:rows].copy(), []
        for segment in segments:
            count, rows = len(segment.wanted), len(segment.tokens)
            outputs.append(Output(logits[:count], hidden[:rows]))
            logits, hidden = logits[count:], hidden[rows:]
        return outputs

    def _summarized(self, count: int) -> Sequence[Logits]:
        floats, top = self._summaries[:count].copy(), min(TOP, self.vocab_size)
        integers, whole = floats.view(np.int32), _RowsOnDevice(self._fetch_row, count)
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

    def _fetch_row(self, row: int) -> Floats:
        self._activate()
        address = self._address(self._program.logits) + row * self._logits_row.nbytes
        self._stream.download(self._logits_row, address)
        self._stream.synchronize()
        return np.array(self._logits_row)

    def _address(self, value: Value | None) -> int:
        return self._buffers.values[value] if value else 0

    def _activate(self) -> None:
        if not self._release.alive:
            raise DeviceError("the model is closed; load the bundle again")
        self._gpu.activate()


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


def _groups(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Runs of them that fit in one pass."""
    group: list[Segment] = []
    rows = 0
    for segment in segments:
        if (rows := rows + len(segment.tokens)) > MOST_ROWS:
            yield group
            group, rows = [], len(segment.tokens)
        group.append(segment)
    yield group
