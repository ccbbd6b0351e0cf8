"""What the devices that have no page table share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from draftline.devices.base import Finished, Limits, Output, Segment, Ticket


class SlotDevice(ABC):
    """A page is a slot that holds a whole context, and segments run one after another."""

    limits: Limits

    def submit(self, segments: Sequence[Segment]) -> Ticket:
        for segment in segments:
            if not (self.limits.trees or segment.is_chain):  # it would run as a chain
                raise ValueError("this device verifies chains only")
        # A head that has no cache names no slot.
        return Finished([self._run(s.pages[0] if s.pages else 0, s) for s in segments])

    def commit(self, pages: Sequence[int], start: int, path: Sequence[int]) -> None:  # noqa: B027
        """A chain's rows are already in place."""

    def copy_page(self, source: int, to: int) -> None:
        raise ValueError("a slot is too large to copy")

    @abstractmethod
    def _run(self, slot: int, segment: Segment) -> Output: ...
