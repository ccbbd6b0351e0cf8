"""The memory that a pass works in, for the most rows that one can have."""

from collections.abc import Callable
from dataclasses import dataclass

from draftline.backends.cpu.structures import Slots
from draftline.backends.gpu_kernels.arguments import MOST_ROWS, STEP, UNIT, Heads
from draftline.backends.gpu_kernels.attention_tasks import SPAN_RESULT_BYTES
from draftline.bundle.kernel_format import PAGE
from draftline.bundle.program import Attention, Linear, Program, Value, with_spent_values


@dataclass(frozen=True)
class Sizes:
    max_context: int
    page_count: int
    max_rows: int
    recurrent_slots: int = 0


class DeviceBuffers:
    def __init__(self, allocate: Callable[[int], int], program: Program, sizes: Sizes) -> None:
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

        self._program, self._sizes = program, sizes
        self._layer_bytes = [
            2 * cache.kv_heads * sizes.page_count * PAGE * cache.head_dim
            for cache in program.caches
        ]
        self._caches = [
            [allocate(cache.layers * size) for _ in range(2)]
            for cache, size in zip(program.caches, self._layer_bytes, strict=True)
        ]
        self._states, self._logs = (
            program.log_size and allocate(4 * sizes.recurrent_slots * size)
            for size in (program.state_size, sizes.max_rows * program.log_size)
        )

    def cache(self, group: int, layer: int) -> Heads:
        shape, pages = self._program.caches[group], self._sizes.page_count
        places = (start + layer * self._layer_bytes[group] for start in self._caches[group])
        return Heads(*places, kv_heads=shape.kv_heads, dim=shape.head_dim, cache_pages=pages)

    def slots(self, state_at: int, log_at: int) -> Slots:
        sizes = (self._program.state_size, self._program.log_size, self._sizes.max_rows)
        return Slots(self._states + 4 * state_at, self._logs + 4 * log_at, *sizes)


def working_bytes(program: Program, positions: int) -> int:
    """The values, the rotary tables and the spans' results. The other buffers are small."""
    rotations = {step.rotation for step in program.steps if isinstance(step, Attention)}
    tables = 2 * positions * sum(rotation.width for rotation in rotations if rotation)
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
