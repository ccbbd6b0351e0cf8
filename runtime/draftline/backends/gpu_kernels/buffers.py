"""The memory that a pass works in, for the most rows that one can have."""

from draftline.backends.gpu.stream import CudaStream
from draftline.backends.gpu_kernels.arguments import MOST_ROWS, STEP, TOP, UNIT
from draftline.bundle.kernel_format import PAGE
from draftline.bundle.program import Attention, Linear, Program, Value, with_spent_values

SUMMARY_WORDS = 2 * TOP + 2
"""A row's best ids, their logits, its log-sum-exp and its pick."""


class DeviceBuffers:
    def __init__(self, stream: CudaStream, program: Program, page_count: int) -> None:
        numbers, widths = _share_buffers(program)
        addresses = [stream.allocate(4 * MOST_ROWS * width) for width in widths]
        self.values = {value: addresses[number] for value, number in numbers.items()}
        self.summaries = stream.allocate(4 * MOST_ROWS * SUMMARY_WORDS)

        products = [step for step in program.steps if isinstance(step, Linear)]
        inputs = -(-max((step.x.width for step in products), default=1) // UNIT) * UNIT
        self.quantized = [
            (stream.allocate(MOST_ROWS * inputs), stream.allocate(8 * MOST_ROWS * inputs // STEP))
            for _ in range(2)
        ]
        """Levels and scales. A product reads one pair while it writes the next one's."""
        # Each tile of rows has one for each block or head that another launch will read.
        attended = [step.qkv.width for step in program.steps if isinstance(step, Attention)]
        self.counters = stream.allocate(4 * MOST_ROWS * -(-max([inputs, *attended]) // STEP))

        self.page_count = page_count
        self.layer_bytes = 2 * program.kv_heads * page_count * PAGE * program.head_dim
        size = program.layers * self.layer_bytes  # zero for a head with no attention
        self.keys, self.cached_values = (size and stream.allocate(size) for _ in range(2))


def working_bytes(program: Program, positions: int) -> int:
    """The values and the rotary tables, beside which the other buffers are small."""
    rotations = {step.rotation for step in program.steps if isinstance(step, Attention)}
    tables = 2 * positions * sum(rotation.frequencies for rotation in rotations if rotation)
    return 4 * (MOST_ROWS * sum(_share_buffers(program)[1]) + tables)


def _share_buffers(program: Program) -> tuple[dict[Value, int], list[int]]:
    """Each value's buffer, and each buffer's width. One is used again after its last reader."""
    numbers = {program.states: 0} if program.states else {}
    widths = [value.width for value in numbers]
    free: list[int] = []
    for step, spent in with_spent_values(program):
        number = next((n for n in free if widths[n] == step.y.width), len(widths))
        if number in free:
            free.remove(number)
        else:
            widths.append(step.y.width)
        numbers[step.y] = number
        free += [numbers[value] for value in spent]
    return numbers, widths
