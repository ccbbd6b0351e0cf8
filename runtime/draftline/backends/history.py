"""Writes the history that runtime/kernels/recurrence.h describes."""

from collections.abc import Sequence

from draftline.backends.base import NO_SLOT, Segment

HISTORY_WORDS = 6


def history_words(segments: Sequence[Segment]) -> list[int]:
    """A model with no recurrent layers gets only a count of zero."""
    recurring = [(segment, segment.recurrence) for segment in segments if segment.recurrence]
    words, first_row = [len(recurring)], 0
    lists: list[int] = []
    for segment, (source, replayed, target) in recurring:
        lists_at = 1 + HISTORY_WORDS * len(recurring) + len(lists)
        words += (first_row, len(segment.tokens), source, target, len(replayed), lists_at)
        lists += (*replayed, *segment.parents)
        first_row += len(segment.tokens)
    return words + lists


def check_history(segment: Segment, slots: int, log_rows: int) -> None:
    """As the CPU's operators do."""
    source, replayed, target = segment.recurrence or (NO_SLOT, (), NO_SLOT)
    if not ((0 if replayed else NO_SLOT) <= source < slots and source != target in range(slots)):
        raise ValueError("a segment must read one slot, and write another")
    if not all(0 <= row < log_rows for row in replayed):
        raise ValueError("the log has no such row")
    settled = max(0, len(segment.tokens) - log_rows)
    if any(parent < min(row, settled) - 1 for row, parent in enumerate(segment.parents)):
        raise ValueError("a segment can branch only among the rows that it logs")
