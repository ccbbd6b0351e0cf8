"""Runs a text straight on a backend, to compare its logits with a reference.

It overwrites the first pages, so a pool that holds any must be cleared.
"""

from collections.abc import Iterable
from itertools import chain, repeat

import numpy as np

from draftline.arrays import Floats
from draftline.backends.base import Backend, Output, Segment
from draftline.bundle.reference import Distance, Reference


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
    pages = first_pages(backend)
    for start in range(0, first, backend.prefill_chunk):
        chunk = tokens[start : min(start + backend.prefill_chunk, first)]
        backend.forward([Segment.chain(pages, start, chunk)])
    rows, start, widths = [], first, chain(widths, repeat(backend.max_rows - decoys))
    while run := tokens[start : start + next(widths)]:
        decoy = tokens[:1] if decoys and start + len(run) < backend.max_context else []
        path = range(len(decoy), len(decoy) + len(run))
        parents = [-1] * len(decoy) + [-1, *path[:-1]]
        rows.append(
            stacked(backend.forward([Segment(pages, start, decoy + run, parents, path)])[0])
        )
        backend.commit(pages, start, path)
        start += len(run)
    return np.concatenate(rows)


def stacked(output: Output) -> Floats:
    return np.stack([row.full() for row in output.logits])


def first_pages(backend: Backend) -> range:
    """Enough for one context."""
    return range(-(-backend.max_context // backend.page_size))
