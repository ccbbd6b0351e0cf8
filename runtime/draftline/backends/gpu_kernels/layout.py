"""A model's memory on the device, and its launches for each size of pass."""

from collections.abc import Callable

from draftline.backends.gpu_kernels.arguments import MOST_ROWS
from draftline.backends.gpu_kernels.attention_tasks import AttentionTasks
from draftline.backends.gpu_kernels.buffers import DeviceBuffers, Sizes
from draftline.backends.gpu_kernels.launches import Launch, Launches
from draftline.backends.gpu_kernels.specialization import Specializer
from draftline.backends.gpu_kernels.weights import DeviceWeights
from draftline.bundle.program import Program

GRAPH_ROWS = (2, 4, 8, 16, 32, 64, 128, MOST_ROWS)
"""The most rows of each CUDA graph."""


class Layout:
    def __init__(self, program: Program, allocate: Callable[[int], int], sizes: Sizes) -> None:
        self._program = program
        self._specializer = Specializer()
        self.weights = DeviceWeights(allocate, program, sizes.max_context)
        self.buffers = DeviceBuffers(allocate, program, sizes)

    def graphs(
        self, multiprocessors: int, table: int, summaries: int
    ) -> dict[int, tuple[AttentionTasks, list[Launch]]]:
        """By their rows. They read the pass's table and write its summaries at these addresses."""
        graphs = {}
        for rows in GRAPH_ROWS:
            tasks = AttentionTasks(self._program, rows, multiprocessors)
            launches = Launches(self._program, self.weights, self.buffers, table, tasks, rows)
            graphs[rows] = (
                tasks,
                [*map(self._specializer.specialized, launches.in_order(summaries))],
            )
        return graphs

    @property
    def definitions(self) -> str:
        """The source of those graphs' kernels."""
        return self._specializer.definitions


def kernel_definitions(program: Program) -> str:
    """With no GPU: no kernel depends on an address, on the cache's size or on the count of SMs."""
    anywhere = 256
    layout = Layout(program, lambda size: anywhere, Sizes(1, 1, 1, 1))
    layout.graphs(1, anywhere, anywhere)
    return layout.definitions
