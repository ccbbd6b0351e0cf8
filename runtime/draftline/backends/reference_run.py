"""Runs a text straight on a backend, to compare its logits with a reference.

It overwrites the first pages, so a pool that holds any must be cleared.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import numpy as np

from draftline.arrays import Floats
from draftline.backends.base import NO_SLOT, Backend, Output, Recurrence, Segment, logged_part
from draftline.bundle.reference import Distance, Reference


class Trail:
    """One text's passes, each going on from a path through the last."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._recurrence = Recurrence(NO_SLOT, (), 0) if backend.recurrent_slots else None

    def can_branch(self, rows: int) -> bool:
        """At the start of a segment of so many."""
        return not self._recurrence or rows <= self._backend.max_rows

    def forward(self, segment: Segment) -> Output:
        return self._backend.forward([segment._replace(recurrence=self._recurrence)])[0]

    def keep(self, segment: Segment, path: Sequence[int]) -> None:
        self._backend.commit(segment.pages, segment.start, path)
        if last := self._recurrence:
            logged = logged_part(path, len(segment.tokens), self._backend.max_rows)
            self._recurrence = Recurrence(last.target, logged, 1 - last.target)

    def prefill(self, pages: Sequence[int], tokens: Sequence[int]) -> None:
        for start in range(0, len(tokens), step := self._backend.prefill_chunk):
            self.forward(chunk := Segment.chain(pages, start, tokens[start : start + step]))
            if self._recurrence:
                self.keep(chunk, range(len(chunk.tokens)))


def distance_of(backend: Backend, reference: Reference, *, winding: bool = False) -> Distance:
    """`winding` takes the backend's other paths: it prefills a part, and runs the rest as trees."""
    end = min(len(reference.tokens), backend.max_context)
    tokens = reference.tokens[:end].tolist()
    if reference.states is not None:
        whole = Segment.chain(first_pages(backend), 0, tokens, range(end), reference.states[:end])
        return reference.distance_from(stacked(backend.forward([whole])[0]))
    first, decoys = end // 4 if winding else 0, winding and backend.supports_trees
    return reference.distance_from(sequence_logits(backend, tokens, first, decoys=decoys), first)


def sequence_logits(
    backend: Backend,
    tokens: list[int],
    first: int = 0,
    *,
    decoys: bool = False,
    widths: Iterable[int] = (),
) -> Floats:
    """The logits after each of tokens[first:]. The first passes take `widths` tokens each.

    With `decoys`, each pass is a tree whose first branch is wrong, so that its rows must move.
    """
    pages, trail = first_pages(backend), Trail(backend)
    trail.prefill(pages, tokens[:first])
    rows, start, widths = [], first, chain(widths, repeat(backend.max_rows - decoys))
    while run := tokens[start : start + next(widths)]:
        has_room = start + len(run) < backend.max_context and trail.can_branch(len(run) + 1)
        decoy = tokens[:1] if decoys and has_room else []
        path = range(len(decoy), len(decoy) + len(run))
        parents = [-1] * len(decoy) + [-1, *path[:-1]]
        segment = Segment(pages, start, decoy + run, parents, path)
        rows.append(stacked(trail.forward(segment)))
        trail.keep(segment, path)
        start += len(run)
    return np.concatenate(rows)


def stacked(output: Output) -> Floats:
    return np.stack([row.full() for row in output.logits])


def first_pages(backend: Backend) -> range:
    """Enough for one context."""
    return range(-(-backend.max_context // backend.page_size))
