"""Runs a text straight on a backend, to compare its logits with a reference.

It overwrites the first pages, so a pool that holds any must be cleared.
"""

import numpy as np

from draftline.arrays import Floats
from draftline.backends.base import Backend, Segment
from draftline.bundle.reference import Distance, Reference


def distance_of(backend: Backend, reference: Reference, *, winding: bool = False) -> Distance:
    """`winding` takes the backend's other paths: it prefills a part, and runs the rest as trees."""
    end = min(len(reference.tokens), backend.max_context)
    tokens = reference.tokens[:end].tolist()
    if reference.states is not None:
        whole = Segment.chain(first_pages(backend), 0, tokens, range(end), reference.states[:end])
        (output,) = backend.forward([whole])
        return reference.distance_from(np.stack([row.full() for row in output.logits]))
    first, decoys = end // 4 if winding else 0, winding and backend.supports_trees
    return reference.distance_from(sequence_logits(backend, tokens, first, decoys=decoys), first)


def sequence_logits(
    backend: Backend, tokens: list[int], first: int = 0, *, decoys: bool = False
) -> Floats:
    """The logits after each of tokens[first:].

    With `decoys`, each pass is a tree whose first branch is wrong, so that its rows must move.
    """
    pages = first_pages(backend)
    for start in range(0, first, backend.prefill_chunk):
        chunk = tokens[start : min(start + backend.prefill_chunk, first)]
        backend.forward([Segment.chain(pages, start, chunk)])
    rows: list[Floats] = []
    step = backend.max_rows - decoys
    for start in range(first, len(tokens), step):
        chain = tokens[start : start + step]
        decoy = tokens[:1] if decoys and start + len(chain) < backend.max_context else []
        path = range(len(decoy), len(decoy) + len(chain))
        parents = [-1] * len(decoy) + [-1, *path[:-1]]
        (output,) = backend.forward([Segment(pages, start, decoy + chain, parents, path)])
        rows += [row.full().copy() for row in output.logits]
        backend.commit(pages, start, path)
    return np.stack(rows)


def first_pages(backend: Backend) -> range:
    """Enough for one context."""
    return range(-(-backend.max_context // backend.page_size))
