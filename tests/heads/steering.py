"""Makes random heads right some of the time, and has a fixed planner verify trees."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

PROMPT = np.random.default_rng(0).integers(3, 320, 37).tolist()
FEW_TOKENS = dict.fromkeys([10, 52, 94], 100)
"""A logit_bias that leaves the drafter and the target only three choices."""


@contextmanager
def trees(loaded):
    speculations, possible = loaded.engine.speculations, loaded.devices["target"].limits.trees
    choose = speculations.choose
    with patch.object(speculations, "choose", lambda *a: replace(choose(*a), branches=possible)):
        yield
