"""The interface between decoding and a device."""

from collections.abc import Sequence
from typing import Protocol

from draftline.arrays import Floats, Ids


class Logits(Protocol):
    """One row of a pass's result, valid until the backend's next pass.

    Reading a row that holds NaN or infinity raises NumericalError.
    """

    def top(self, count: int) -> tuple[Ids, Floats]:
        """The best ids and their logits, best first. Of equal logits, the lowest id leads."""

    def logprob(self, token: int) -> float: ...

    def full(self) -> Floats:
        """The whole row, which the caller must not change. On a GPU it costs a copy."""


class Backend(Protocol):
    """One model on one device, with a fixed set of cache slots.

    A pass attends to a slot's first `start` positions and writes its own rows after them, so
    passing a smaller `start` is the whole of a rollback.
    """

    description: str
    vocab_size: int
    max_context: int
    slots: int
    prefill_chunk: int
    """The most tokens that `prefill` takes."""
    max_rows: int
    """The most tokens that `verify` takes."""
    supports_trees: bool
    states: Floats
    """A head's inputs, which the caller fills before a pass, a row for each token."""
    hidden: Floats
    """The states that the last pass returned, a row for each token. Often it has no columns."""

    def prefill(self, slot: int, start: int, tokens: Sequence[int]) -> None: ...

    def verify(
        self,
        slot: int,
        start: int,
        tokens: Sequence[int],
        parents: Sequence[int],
        wanted: Sequence[int],
    ) -> Sequence[Logits]:
        """Runs a tree, and returns the `wanted` rows. A parent is an earlier row, or -1."""

    def keep(self, slot: int, start: int, path: Sequence[int]) -> None:
        """Makes these rows of the last pass the positions from `start` on."""

    def close(self) -> None: ...


def require_chain(tokens: Sequence[int], parents: Sequence[int]) -> None:
    """For a backend that doesn't support trees, and would otherwise run one as a chain."""
    if list(parents) != list(range(-1, len(tokens) - 1)):
        raise ValueError("this backend verifies chains only")
