"""Runs one segment straight on a backend, in the pages of its `slot`-th context."""

import numpy as np

from draftline.backends.base import Segment
from draftline.backends.reference_run import first_pages


def pages_of(backend, slot=0):
    count = len(first_pages(backend))
    return range(slot * count, (slot + 1) * count)


def prefill(backend, slot, start, tokens):
    backend.forward([Segment.chain(pages_of(backend, slot), start, tokens)])


def verify(backend, slot, start, tokens, parents, wanted):
    segment = Segment(pages_of(backend, slot), start, tokens, parents, wanted)
    return backend.forward([segment])[0].logits


def keep(backend, slot, start, path):
    backend.commit(pages_of(backend, slot), start, path)


def rows_of(backend, start, tokens, parents=None, slot=0):
    parents = range(-1, len(tokens) - 1) if parents is None else parents
    rows = verify(backend, slot, start, tokens, parents, range(len(tokens)))
    return np.stack([row.full() for row in rows])
