"""The memory that a pass works in, for the most rows that one can have."""

from collections.abc import Callable

from draftline.backends.gpu_kernels.arguments import MOST_ROWS, STEP, UNIT
from draftline.backends.gpu_kernels.attention_tasks import SPAN_RESULT_BYTES
from draftline.bundle.kernel_format import PAGE
from draftline.bundle.program import Attention, Linear, Program, Value, with_spent_values


class DeviceBuffers:
    def __init__(self, allocate: Callable[[int], int], program: Program, page_count: int) -> None:
        numbers, widths = _share_buffers(program)
        addresses = [allocate(4 * MOST_ROWS * width) for width in widths]
        self.values = {value: addresses[number] for value, number in numbers.items()}

        products = [step for step in program.steps if isinstance(step, Linear)]
        inputs = -(-max((step.x.width for step in products), default=1) // UNIT) * UNIT
        self.quantized = [
            (allocate(MOST_ROWS * inputs), allocate(8 * MOST_ROWS * inputs // STEP))
            for _ in range(2)
        ]
        """Levels and scales. A product reads one pair while it writes the next one's."""
        # Each tile of rows has one for each block of inputs, and one for each head.
        self.counters = allocate(4 * MOST_ROWS * inputs // STEP)
        heads = max((s.heads for s in program.steps if isinstance(s, Attention)), default=0)
        self.span_counters = heads and allocate(4 * MOST_ROWS * heads)
        self.span_results = heads and allocate(SPAN_RESULT_BYTES)

        self.page_count = page_count
        self.layer_bytes = 2 * program.kv_heads * page_count * PAGE * program.head_dim
        size = program.layers * self.layer_bytes  # zero for a head with no attention
        self.keys, self.cached_values = (size and allocate(size) for _ in range(2))


def working_bytes(program: Program, positions: int) -> int:
    """The values, the rotary tables and the spans' results. The other buffers are small."""
    rotations = {step.rotation for step in program.steps if isinstance(step, Attention)}
    tables = 2 * positions * sum(rotation.frequencies for rotation in rotations if rotation)
    return 4 * (MOST_ROWS * sum(_share_buffers(program)[1]) + tables) + SPAN_RESULT_BYTES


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
