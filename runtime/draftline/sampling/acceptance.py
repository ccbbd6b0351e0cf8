"""The two acceptance rules. Each gives the next token, distributed exactly as the target's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draftline.arrays import Floats
from draftline.devices.base import Logits
from draftline.sampling.sampler import Sampler


class Sample(NamedTuple):
    """A token that a drafter drew from `distribution`, for the `rejection` rule."""

    token: int
    distribution: Floats


def next_token(
    sampler: Sampler, logits: Logits, sequence: Sequence[int], sample: Sample | None
) -> int:
    """A proposal is accepted when it is the token that this returns.

    Under `coupled`, and when greedy, the token doesn't depend on any proposal.
    """
    if not sampler.uses_rejection:
        return sampler.pick(logits, sequence)
    p = sampler.distribution(logits, sequence)
    if sample is None:
        # For a fixed proposal x, drawing from p and comparing is the same rule with q(x) = 1.
        return sampler.draw(p)
    x, q = sample
    if sampler.random.random() * q[x] < p[x]:
        return x
    residual = np.maximum(p - q, 0)
    # It is empty only when rounding alone rejected a draft equal to the target.
    return sampler.draw(residual if residual.any() else p)
