"""Spends a pass's rows on all sequences' drafts, and on the prompts that wait."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from draftline.planning.accounts import DrafterAccount
from draftline.planning.bidding import Bidding, Clock, fill_chains
from draftline.planning.prices import Prices
from draftline.planning.round_plan import RoundPlan
from draftline.planning.verify_cost import VerifyCost

_FIRST_TIMINGS = 2
_DOUBLINGS = 8
_NARROW_EVERY = 24
# Prompts may make a pass this many times as long, for the streams that share it.
_PREFILL_SLOWDOWN = 3
_LEAST_PROMPT_ROWS = 16


class Timing(NamedTuple):
    prompt_rows: int
    verify_seconds: float
    step_seconds: float


class Planner:
    """Maximizes tokens per second: at the current rate, time has a price in tokens, and a draft
    step or a verified row is bought when it is expected to add more tokens than that. More
    sequences raise the rate, and so the price, and so it drafts less."""

    def __init__(self, drafters: Collection[str], most_rows: int, clock: Clock) -> None:
        """`drafters` are asked in order, after any that a request brings."""
        self._drafters = drafters
        self._most_rows = most_rows
        self._clock = clock
        self._verify_cost = VerifyCost(most_rows)
        self._accounts: dict[tuple[str, int], DrafterAccount] = defaultdict(DrafterAccount)
        # By band, the steps that had no prompt rows: all of them, and those that were planned.
        self._timed_steps = Counter[int]()
        self._steps = Counter[int]()
        self._context = 0
        """The mean of the last step's sequences."""
        self._plain_seconds = 0.0
        """What that step's pass would take with one row for each. Zero until a pass is timed."""

    def prompt_rows(self, sequences: int) -> int:
        """The share of the waiting prompts, in a pass that has so many rounds."""
        if self._timed_steps[_band(sequences)] < _FIRST_TIMINGS:
            return 0  # it can't tell how much prompts slow a pass until it has timed one without
        seconds = self._verify_cost.seconds(self._context)
        affordable = bisect(seconds, _PREFILL_SLOWDOWN * seconds[sequences - 1])
        return max(affordable - sequences, _LEAST_PROMPT_ROWS)

    def plan(self, plans: Sequence[RoundPlan], prompt_rows: int) -> None:
        """Runs the drafters, and sets each plan's `nodes`."""
        fill_chains([plan for plan in plans if not plan.style and plan.sessions])
        self._plain_seconds = 0.0
        if plans:
            self._context = sum(len(plan.tree.tokens) for plan in plans) // len(plans)
        if self._verify_cost.is_timed and any(plan.style for plan in plans):
            self._plan_adaptive(plans, _rows(plans) + prompt_rows)

    def learn(self, plans: Sequence[RoundPlan], timing: Timing) -> None:
        if not plans or any(plan.error for plan in plans):
            return
        rows = _rows(plans) + timing.prompt_rows
        self._verify_cost.observe(rows, self._context, timing.verify_seconds)
        band = _band(len(plans))
        if not timing.prompt_rows:
            self._timed_steps[band] += 1
            self._steps[band] += 1 if self._plain_seconds else 0
        if not self._plain_seconds:
            return
        for plan in plans:
            if style := plan.style:
                for node, token in plan.outcome.items():
                    # Even a proposal that wasn't verified is now known to be right or wrong.
                    for child in node.children.values():
                        style.calibration.learn(child.votes, node.asked, child.token == token)
                if not timing.prompt_rows:
                    passes = timing.step_seconds / self._plain_seconds
                    style.paces[band].record(len(plan.outcome), passes)
        sources = [node.source for plan in plans for node in plan.outcome if node.parent]
        for name, account in self._accounts_of(plans).items():
            saved_seconds = sources.count(name) * self._plain_seconds / len(plans)
            account.end_round(timing.step_seconds, saved_seconds)

    def _plan_adaptive(self, plans: Sequence[RoundPlan], taken_rows: int) -> None:
        adaptive, band = [plan for plan in plans if plan.style], _band(len(plans))
        seconds = self._verify_cost.seconds(self._context)
        self._plain_seconds = seconds[len(plans) - 1]
        # At a new load, widths double from the plain one, so that the whole curve gets measured.
        widest = min(len(plans) << min(self._steps[band], _DOUBLINGS), self._most_rows)
        for index, plan in enumerate(adaptive):
            plan.tree.limit(max(0, widest - taken_rows + index) // len(adaptive))
        if not any(plan.tree.max_nodes for plan in adaptive):
            return
        tokens = sum(plan.style.paces[band].speedup if plan.style else 1 for plan in plans)
        trees = [plan.tree for plan in adaptive]
        prices = Prices(trees, seconds[taken_rows - 1 :], tokens / self._plain_seconds)
        drafting = Bidding(adaptive, prices, self._clock)
        drafting.run(self._accounts_of(plans))
        rows = drafting.cut.rows
        if self._steps[band] % _NARROW_EVERY == 0:
            # Passes of one width can't show that a narrower one would be much cheaper.
            rows = (taken_rows + rows + 1) // 2 - taken_rows
        for plan, share in zip(adaptive, prices.shares(rows), strict=True):
            plan.nodes = plan.tree.best()[:share]

    def _accounts_of(self, plans: Sequence[RoundPlan]) -> dict[str, DrafterAccount]:
        used = dict.fromkeys(name for plan in plans if plan.style for name in plan.sessions)
        names = [name for name in used if name not in self._drafters]
        names += [name for name in self._drafters if name in used]
        return {name: self._accounts[name, _band(len(plans))] for name in names}


def _rows(plans: Sequence[RoundPlan]) -> int:
    return sum(1 + len(plan.nodes) for plan in plans)


def _band(sequences: int) -> int:
    """Loads within a factor of two are learned together."""
    return (sequences - 1).bit_length()
