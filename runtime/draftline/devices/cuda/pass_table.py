"""Writes the table that runtime/kernels/cuda/pass.cuh describes."""

import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from draftline.devices.base import Segment
from draftline.devices.cuda.arguments import MOST_ROWS, MOST_SEGMENT_ROWS
from draftline.devices.cuda.attention_tasks import MOST_TASKS
from draftline.devices.nvidia.stream import CudaStream
from draftline.devices.segments import HISTORY_WORDS, history_words
from draftline.program.program import PAGE

MOST_MOVES = 1024

_HEADER_WORDS, _ROW_WORDS, _SEGMENT_WORDS, _NOISE_WORDS = 9, 7, 3, 3
_WORD = 0xFFFFFFFF
_SEEN = struct.Struct(f"<{MOST_SEGMENT_ROWS // 32}I")


class PassTable:
    def __init__(self, stream: CudaStream, max_context: int) -> None:
        self._stream = stream
        # Each row can be a segment, and wanted.
        per_row = _ROW_WORDS + _SEGMENT_WORDS + -(-max_context // PAGE) + 1 + _NOISE_WORDS
        per_row += HISTORY_WORDS + 1 + MOST_SEGMENT_ROWS
        size = 4 * (_HEADER_WORDS + 1 + MOST_ROWS * per_row + 2 * MOST_TASKS + 2 * MOST_MOVES)
        self._pinned = stream.allocate_pinned(size).view(np.uint32)
        self.address = stream.allocate(size)

    def upload(self, segments: Sequence[Segment], tasks: list[int], moves: list[int]) -> None:
        """`tasks` are AttentionTasks' words, and `moves` are pairs of places in the cache."""
        row_count = sum(len(segment.tokens) for segment in segments)
        lists_at, first_row = _HEADER_WORDS + _ROW_WORDS * row_count, 0
        rows: list[int] = []
        lists: list[int] = []
        wanted: list[int] = []
        noise: list[int] = []
        for segment in segments:
            count, at = len(segment.tokens), lists_at + len(lists)
            tree = _tree(tuple(segment.parents))
            for token, depth_and_seen in zip(segment.tokens, tree, strict=True):
                rows += (token, at, *depth_and_seen)
            pages = segment.pages[: -(-(segment.start + count) // PAGE)]
            lists += (first_row, count, segment.start, *pages)
            wanted += [first_row + row for row in segment.wanted]
            noise += _noise_words(segment, tree)
            first_row += count
        wanted_at = lists_at + len(lists)
        tasks_at = wanted_at + len(wanted)
        moves_at = tasks_at + len(tasks)
        noise_at = moves_at + len(moves)
        header = [row_count, len(wanted), wanted_at, len(tasks) // 2, tasks_at]
        header += [len(moves) // 2, moves_at, noise_at, noise_at + len(noise)]
        history = [word & _WORD for word in history_words(segments)]
        words = array("I", [*header, *rows, *lists, *wanted, *tasks, *moves, *noise, *history])
        used = self._pinned[: len(words)]
        used.data[:] = words
        self._stream.upload(self.address, used)


@lru_cache(maxsize=1024)
def _tree(parents: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Each row's depth, and then the words whose bits are the rows that it sees."""
    seen: list[int] = []
    for row, parent in enumerate(parents):
        if not -1 <= parent < row:
            raise ValueError("a row's parent must come before it")
        seen.append(1 << row | (seen[parent] if parent >= 0 else 0))
    return [(b.bit_count() - 1, *_SEEN.unpack(b.to_bytes(_SEEN.size, "little"))) for b in seen]


def _noise_words(segment: Segment, tree: list[tuple[int, ...]]) -> list[int]:
    if not segment.noise:
        return [0] * (_NOISE_WORDS * len(segment.wanted))
    (inverse,) = struct.unpack("I", struct.pack("f", 1 / segment.noise.temperature))
    streams = (segment.noise.stream_at(tree[row][0]) for row in segment.wanted)
    return [word for stream in streams for word in (stream & _WORD, stream >> 32, inverse)]
