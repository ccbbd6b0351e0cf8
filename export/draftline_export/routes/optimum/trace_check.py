"""Runs a traced graph as decoding will. A trace can bake in a branch that suits only its sample."""

import logging
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path

import numpy as np

from draftline.arrays import Floats
from draftline.devices.onnxruntime.optimum import Cache, OptimumSession
from draftline.devices.onnxruntime.stock import padded
from draftline.errors import DeviceError, ExportError
from draftline_export.routes.base import ModelJob

_WIDTHS = (7, 1, 2, 16, 1, 5)
CHECKED_ROWS = sum(_WIDTHS)
_PREFILL_CHUNK = 96
_TOLERANCE = 0.01
"""On a logit less its row's mean, as a share of the row's standard deviation."""

logger = logging.getLogger("draftline")


def check_trace(traced: Path, job: ModelJob, tokens: list[int], expected: Floats) -> bool:
    """Whether it rounds alike at every width. `expected` is for the last of `tokens`."""
    subject, first = f"Optimum's graph of {job.source.name}", len(tokens) - len(expected)
    try:
        session = OptimumSession(traced, job.threads)
        cache = session.empty_cache()
        for start in range(0, first, _PREFILL_CHUNK):
            _, cache = session.run(cache, start, tokens[start : min(start + _PREFILL_CHUNK, first)])
        wide, narrow = (_decode(session, cache, tokens, first, w) for w in (_WIDTHS, [1]))
    except DeviceError as error:
        raise ExportError(f"{subject} doesn't run: {error}") from error

    difference = np.stack([wide, narrow]) - expected
    difference -= difference.mean(axis=-1, keepdims=True)
    worst = float((np.abs(difference).max(axis=-1) / expected.std(axis=-1)).max())
    if not worst <= _TOLERANCE:
        raise ExportError(
            f"{subject} doesn't give transformers' logits near position {len(tokens)} "
            f"(they differ by {worst:.2g} standard deviations), so its text would be wrong; "
            "a smaller --max-context may avoid the fault"
        )
    if not (is_exact := np.array_equal(wide[:-1], narrow[:-1])) and job.role == "target":
        logger.warning(
            "%s rounds differently in passes of different widths, so speculation may change a "
            "token where two nearly tie. It will decode plainly, unless a request names a drafter",
            subject,
        )
    return is_exact


def _decode(
    session: OptimumSession, cache: Cache, tokens: list[int], start: int, widths: Iterable[int]
) -> Floats:
    rows = []
    for width in cycle(widths):
        if not (chain := tokens[start : start + width]):
            break
        is_last = start + len(chain) == len(tokens)  # the context may end here
        logits, cache = session.run(cache, start, chain if is_last else padded(chain))
        rows.append(logits[0, : len(chain)])
        start += len(chain)
    return np.vstack(rows)
