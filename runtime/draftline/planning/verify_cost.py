"""The time of a target pass, by width and context length, learned from the passes that run."""

import math

import numpy as np

_WIDTH_KNOTS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 24, 32, 48, 64, 96, 128)
# Optimistic, so that a wide pass is tried before it is ruled out.
_PRIOR_GROWTH_PER_ROW = 0.01
_EXPONENT_VARIANCE = 0.3**2  # of b, in time = rows ** b, between two knots
_EXPONENT_REACH = 1.0  # b is alike at widths whose logarithms are this close
_CONTEXT_VARIANCE = 0.2**2
_CONTEXT_UNIT = 1024
_TIMING_VARIANCE = 0.08**2
_STALL_MARGIN = 1.2
_LEVEL_DRIFT_VARIANCE = 0.02**2
_FORGETTING = 0.002


class VerifyCost:
    """A Kalman filter on the logarithm of a pass's time. Its state is:

    - a level, which drifts as the device throttles;
    - the growth from each knot of the width to the next;
    - two terms for the context, of which one grows with the width.

    A running average for each width would know only the widths that ran lately, and would take a
    throttled minute for the price of whichever ran then. Here one pass moves the whole curve, each
    part as far as it is uncertain. What is no longer observed fades to its prior.
    """

    def __init__(self, max_rows: int) -> None:
        knots = np.array([*(knot for knot in _WIDTH_KNOTS if knot < max_rows), max_rows])
        rows = np.arange(1, max_rows + 1)[:, None]
        spans = np.diff(knots)
        ramps = np.clip((rows - knots[:-1]) / spans, 0, 1)
        self._by_width = np.hstack([np.ones((max_rows, 1)), ramps, np.zeros((max_rows, 2))])
        self._by_context = np.zeros_like(self._by_width)
        self._by_context[:, -2:] = np.hstack([np.ones((max_rows, 1)), np.log2(1 + (rows - 1) / 16)])

        self._prior = np.array([0, *(_PRIOR_GROWTH_PER_ROW * spans), 0, 0])
        growth_variances = _EXPONENT_VARIANCE * np.diff(np.log(knots)) ** 2
        variances = np.array([1, *growth_variances, *[_CONTEXT_VARIANCE] * 2])
        self._state = self._prior.copy()
        self._covariance = np.diag(variances)
        middles, spreads = np.log(knots[:-1] * knots[1:]) / 2, np.sqrt(growth_variances)
        likeness = np.exp(-np.abs(middles[:, None] - middles) / _EXPONENT_REACH)
        self._covariance[1:-2, 1:-2] = likeness * np.outer(spreads, spreads)
        self._retained = np.array([1, *[1 - _FORGETTING] * (len(variances) - 1)])
        self._retained_covariance = np.outer(self._retained, self._retained)
        self._drift = self._covariance * (1 - self._retained_covariance)
        self._drift[0, 0] = _LEVEL_DRIFT_VARIANCE
        self._passes = 0
        self._tried_widths: set[int] = set()

    @property
    def is_timed(self) -> bool:
        return bool(self._tried_widths)

    def seconds(self, context: int) -> list[float]:
        """The time of one row, of two, and so on. It needs one timed pass."""
        logs = self._by_width @ self._state + _length(context) * (self._by_context @ self._state)
        times: list[float] = np.exp(np.maximum.accumulate(logs)).tolist()
        return times

    def observe(self, rows: int, context: int, seconds: float) -> None:
        self._passes += 1
        if self._passes == 1:  # it pays for allocation and page faults
            return
        is_first, is_new = not self.is_timed, rows not in self._tried_widths
        self._tried_widths.add(rows)
        if is_new and self._is_stall(rows, context, seconds):
            return  # it paid for buffers or a graph, and a width that looks dear is seldom retried
        features = self._by_width[rows - 1] + _length(context) * self._by_context[rows - 1]
        self._state = self._prior + self._retained * (self._state - self._prior)
        self._covariance = self._retained_covariance * self._covariance + self._drift
        surprise = math.log(max(seconds, 1e-9)) - float(features @ self._state)
        if is_first:
            self._state[0] += surprise
            surprise = 0.0
        spread = self._covariance @ features
        variance = float(features @ spread) + _TIMING_VARIANCE
        # One pass that the system preempted must not bend the curve.
        limit = 3 * math.sqrt(variance)
        self._state += spread * (min(max(surprise, -limit), limit) / variance)
        self._covariance -= np.outer(spread, spread / variance)

    def _is_stall(self, rows: int, context: int, seconds: float) -> bool:
        """Whether each row cost more than it does in the next narrower pass that was tried."""
        narrower = max((width for width in self._tried_widths if width < rows), default=0)
        if not narrower:
            return False
        return seconds / rows > _STALL_MARGIN * self.seconds(context)[narrower - 1] / narrower


def _length(context: int) -> float:
    """Time grows linearly with context, so its logarithm grows about like this."""
    return math.log1p(context / _CONTEXT_UNIT)
