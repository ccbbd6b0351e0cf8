"""The interface between decoding and a device."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from draftline.arrays import Floats, Ids


class Logits(Protocol):
    """One row of a pass's result. Unless its backend is paged, it is valid only until the next.

    Reading a row that holds NaN or infinity raises NumericalError.
    """

    def top(self, count: int) -> tuple[Ids, Floats]:
        """The best ids and their logits, best first. Of equal logits, the lowest id leads."""

    def logprob(self, token: int) -> float: ...

    def full(self) -> Floats:
        """The whole row, which the caller must not change. On a GPU it costs a copy."""

    def sampled(self) -> int | None:
        """The token that the segment's noise picks, if the device found it."""


class Noise(NamedTuple):
    """What a device needs to sample from a segment's rows, as sampling/noise.py does."""

    temperature: float
    stream_at: Callable[[int], int]
    """From a row's depth in the segment."""


NO_SLOT = -1


class Recurrence(NamedTuple):
    """Where a segment's recurrent layers start and end, as runtime/kernels/recurrence.h says."""

    source: int
    """A slot, or NO_SLOT at the start of a text."""
    replayed: Sequence[int]
    """The rows of its log that belong to the text."""
    target: int


def logged_part(path: Iterable[int], rows: int, log_rows: int) -> list[int]:
    """Of a path through a segment of `rows`, the rows of the log. The rest are in the state."""
    settled = max(0, rows - log_rows)
    return [row - settled for row in path if row >= settled]


class Segment(NamedTuple):
    """One sequence's share of a pass: a chunk of its prompt, a chain or a tree.

    It attends to the first `start` positions of its pages, and writes its own rows after them. So
    passing a smaller `start` is the whole of a rollback.
    """

    pages: Sequence[int]
    start: int
    tokens: Sequence[int]
    parents: Sequence[int]
    """Each row's: an earlier row, or -1."""
    wanted: Sequence[int] = ()
    """The rows that need logits."""
    states: Floats | None = None
    """A head's inputs, a row for each token."""
    noise: Noise | None = None
    recurrence: Recurrence | None = None

    @classmethod
    def chain(
        cls,
        pages: Sequence[int],
        start: int,
        tokens: Sequence[int],
        wanted: Sequence[int] = (),
        states: Floats | None = None,
    ) -> "Segment":
        return cls(pages, start, tokens, range(-1, len(tokens) - 1), wanted, states)

    @property
    def is_chain(self) -> bool:
        return all(parent == row - 1 for row, parent in enumerate(self.parents))


class Output(NamedTuple):
    logits: Sequence[Logits]
    """Of the wanted rows."""
    hidden: Floats
    """The states that the graph returns, a row for each token. Often it has no columns."""


class Backend(Protocol):
    """One model on one device, and the pages of its cache. It keeps no request's state."""

    description: str
    vocab_size: int
    hidden_width: int
    max_context: int
    page_count: int
    is_paged: bool
    """Whether pages are small, and one pass reads the weights once for all its segments."""
    prefill_chunk: int
    """The most rows in a segment that wants no logits."""
    max_rows: int
    """The most rows in one that does, unless the backend is paged."""
    supports_trees: bool
    recurrent_slots: int
    """If it has any, only a segment's last `max_rows` can branch or be taken back."""

    @property
    def page_size(self) -> int: ...

    def forward(self, segments: Sequence[Segment]) -> list[Output]:
        """Running a segment again does no harm, so a failed pass can be retried."""

    def commit(self, pages: Sequence[int], start: int, path: Sequence[int]) -> None:
        """Makes these rows of a segment that has just run the positions from `start` on."""

    def copy_page(self, source: int, to: int) -> None:
        """Only where `is_paged`."""

    def close(self) -> None: ...
