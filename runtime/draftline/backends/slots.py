"""What the backends that have no page table share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from draftline.backends.base import Output, Segment


class SlotBackend(ABC):
    """A page is a slot that holds a whole context, and segments run one after another."""

    is_paged = False
    supports_trees = False
    recurrent_slots = 0
    max_context: int
    page_count: int

    @property
    def page_size(self) -> int:
        return self.max_context

    def forward(self, segments: Sequence[Segment]) -> list[Output]:
        for segment in segments:
            if not (self.supports_trees or segment.is_chain):  # it would run as a chain
                raise ValueError("this backend verifies chains only")
        # A head that has no cache names no slot.
        return [
            self._run(segment.pages[0] if segment.pages else 0, segment) for segment in segments
        ]

    def commit(self, pages: Sequence[int], start: int, path: Sequence[int]) -> None:  # noqa: B027
        """A chain's rows are already in place."""

    def copy_page(self, source: int, to: int) -> None:
        raise ValueError("a slot is too large to copy")

    @abstractmethod
    def _run(self, slot: int, segment: Segment) -> Output: ...
