"""Runs one segment straight on a device, in the pages of its `slot`-th context."""

import numpy as np

from draftline.devices.base import Finished, Segment
from draftline.devices.checks.reference_run import first_pages


def pages_of(device, slot=0):
    count = len(first_pages(device))
    return range(slot * count, (slot + 1) * count)


def intercept(device, run):
    """Each of its passes goes through `run(segments, forward)`, which returns the outputs."""
    submit = device.submit
    device.submit = lambda segments: Finished(run(segments, lambda given: submit(given).wait()))


def prefill(device, slot, start, tokens):
    device.submit([Segment.chain(pages_of(device, slot), start, tokens)]).wait()


def verify(device, slot, start, tokens, parents, wanted):
    segment = Segment(pages_of(device, slot), start, tokens, parents, wanted)
    return device.submit([segment]).wait()[0].logits


def keep(device, slot, start, path):
    device.commit(pages_of(device, slot), start, path)


def rows_of(device, start, tokens, parents=None, slot=0):
    parents = range(-1, len(tokens) - 1) if parents is None else parents
    rows = verify(device, slot, start, tokens, parents, range(len(tokens)))
    return np.stack([row.full() for row in rows])
