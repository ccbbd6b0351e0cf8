"""Runs a text straight on a device, to compare its logits with a reference.

It overwrites the first pages, so a pool that holds any must be cleared.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import numpy as np

from draftline.arrays import Floats
from draftline.bundle.reference import Distance, Reference
from draftline.devices.base import NO_SLOT, Device, Output, Recurrence, Segment, logged_part


class Trail:
    """One text's passes, each going on from a path through the last."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._recurrence = Recurrence(NO_SLOT, (), 0) if device.limits.recurrent_slots else None

    def can_branch(self, rows: int) -> bool:
        """At the start of a segment of so many."""
        return not self._recurrence or rows <= self._device.limits.max_rows

    def forward(self, segment: Segment) -> Output:
        return self._device.submit([segment._replace(recurrence=self._recurrence)]).wait()[0]

    def keep(self, segment: Segment, path: Sequence[int]) -> None:
        self._device.commit(segment.pages, segment.start, path)
        if last := self._recurrence:
            logged = logged_part(path, len(segment.tokens), self._device.limits.max_rows)
            self._recurrence = Recurrence(last.target, logged, 1 - last.target)

    def prefill(self, pages: Sequence[int], tokens: Sequence[int]) -> None:
        for start in range(0, len(tokens), step := self._device.limits.prefill_chunk):
            self.forward(chunk := Segment.chain(pages, start, tokens[start : start + step]))
            if self._recurrence:
                self.keep(chunk, range(len(chunk.tokens)))


def distance_of(device: Device, reference: Reference, *, winding: bool = False) -> Distance:
    """`winding` takes the device's other paths: it prefills a part, and runs the rest as trees."""
    end = min(len(reference.tokens), device.limits.max_context)
    tokens = reference.tokens[:end].tolist()
    if reference.states is not None:
        whole = Segment.chain(first_pages(device), 0, tokens, range(end), reference.states[:end])
        return reference.distance_from(stacked(device.submit([whole]).wait()[0]))
    first, decoys = end // 4 if winding else 0, winding and device.limits.trees
    return reference.distance_from(sequence_logits(device, tokens, first, decoys=decoys), first)


def sequence_logits(
    device: Device,
    tokens: list[int],
    first: int = 0,
    *,
    decoys: bool = False,
    widths: Iterable[int] = (),
) -> Floats:
    """The logits after each of tokens[first:]. The first passes take `widths` tokens each.

    With `decoys`, each pass is a tree whose first branch is wrong, so that its rows must move.
    """
    pages, trail = first_pages(device), Trail(device)
    trail.prefill(pages, tokens[:first])
    rows, start, widths = [], first, chain(widths, repeat(device.limits.max_rows - decoys))
    while run := tokens[start : start + next(widths)]:
        has_room = start + len(run) < device.limits.max_context and trail.can_branch(len(run) + 1)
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


def first_pages(device: Device) -> range:
    """Enough for one context."""
    return range(-(-device.limits.max_context // device.limits.page_size))
