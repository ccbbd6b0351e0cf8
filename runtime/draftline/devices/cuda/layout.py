"""A model's memory on the device, and its launches for each size of pass."""

from collections.abc import Callable

from draftline.devices.base import Limits
from draftline.devices.cuda.arguments import MOST_ROWS
from draftline.devices.cuda.attention_tasks import AttentionTasks
from draftline.devices.cuda.buffers import DeviceBuffers
from draftline.devices.cuda.launches import Launch, Launches, with_norms_apart
from draftline.devices.cuda.specialization import Specializer
from draftline.devices.cuda.weights import DeviceWeights
from draftline.program.program import Program

GRAPH_ROWS = (2, 4, 8, 16, 32, 64, 128, MOST_ROWS)
"""The most rows of each CUDA graph."""


class Layout:
    def __init__(self, program: Program, allocate: Callable[[int], int], limits: Limits) -> None:
        self._program = program = with_norms_apart(program)
        self._specializer = Specializer()
        self.weights = DeviceWeights(allocate, program, limits.max_context)
        self.buffers = DeviceBuffers(allocate, program, limits)

    def graphs(
        self, multiprocessors: int, table: int, summaries: int
    ) -> dict[int, tuple[AttentionTasks, list[Launch]]]:
        """By their rows. They read the pass's table and write its summaries at these addresses."""
        graphs = {}
        for rows in GRAPH_ROWS:
            tasks = AttentionTasks(self._program, rows, multiprocessors)
            launches = Launches(self._program, self.weights, self.buffers, table, tasks, rows)
            specialized = map(self._specializer.specialized, launches.in_order(summaries))
            graphs[rows] = tasks, [*specialized]
        return graphs

    @property
    def definitions(self) -> str:
        """The source of those graphs' kernels."""
        return self._specializer.definitions


def kernel_definitions(program: Program) -> str:
    """With no GPU: no kernel depends on an address, on the cache's size or on the count of SMs."""
    anywhere = 256
    layout = Layout(program, lambda size: anywhere, Limits.paged(1, 1, 1, 1, 1))
    layout.graphs(1, anywhere, anywhere)
    return layout.definitions
