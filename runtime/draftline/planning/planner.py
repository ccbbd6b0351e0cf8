"""Spends a pass's rows on all sequences' drafts, and on the prompts that wait."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from draftline.planning.draft import Draft
from draftline.planning.drafter_account import DrafterAccount
from draftline.planning.drafting import Clock, Drafting, fill_chains
from draftline.planning.prices import Prices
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

    def plan(self, drafts: Sequence[Draft], prompt_rows: int) -> None:
        """Runs the drafters, and sets each draft's `nodes`."""
        fill_chains([draft for draft in drafts if not draft.style and draft.sessions])
        self._plain_seconds = 0.0
        if drafts:
            self._context = sum(len(draft.tree.tokens) for draft in drafts) // len(drafts)
        if self._verify_cost.is_timed and any(draft.style for draft in drafts):
            self._plan_adaptive(drafts, _rows(drafts) + prompt_rows)

    def learn(self, drafts: Sequence[Draft], timing: Timing) -> None:
        if not drafts or any(draft.error for draft in drafts):
            return
        rows = _rows(drafts) + timing.prompt_rows
        self._verify_cost.observe(rows, self._context, timing.verify_seconds)
        band = _band(len(drafts))
        if not timing.prompt_rows:
            self._timed_steps[band] += 1
            self._steps[band] += 1 if self._plain_seconds else 0
        if not self._plain_seconds:
            return
        for draft in drafts:
            if style := draft.style:
                for node, token in draft.outcome.items():
                    # Even a proposal that wasn't verified is now known to be right or wrong.
                    for child in node.children.values():
                        style.calibration.learn(child.votes, node.asked, child.token == token)
                if not timing.prompt_rows:
                    passes = timing.step_seconds / self._plain_seconds
                    style.paces[band].record(len(draft.outcome), passes)
        sources = [node.source for draft in drafts for node in draft.outcome if node.parent]
        for name, account in self._accounts_of(drafts).items():
            saved_seconds = sources.count(name) * self._plain_seconds / len(drafts)
            account.end_round(timing.step_seconds, saved_seconds)

    def _plan_adaptive(self, drafts: Sequence[Draft], taken_rows: int) -> None:
        adaptive, band = [draft for draft in drafts if draft.style], _band(len(drafts))
        seconds = self._verify_cost.seconds(self._context)
        self._plain_seconds = seconds[len(drafts) - 1]
        # At a new load, widths double from the plain one, so that the whole curve gets measured.
        widest = min(len(drafts) << min(self._steps[band], _DOUBLINGS), self._most_rows)
        for index, draft in enumerate(adaptive):
            draft.tree.limit(max(0, widest - taken_rows + index) // len(adaptive))
        if not any(draft.tree.max_nodes for draft in adaptive):
            return
        tokens = sum(draft.style.paces[band].speedup if draft.style else 1 for draft in drafts)
        trees = [draft.tree for draft in adaptive]
        prices = Prices(trees, seconds[taken_rows - 1 :], tokens / self._plain_seconds)
        drafting = Drafting(adaptive, prices, self._clock)
        drafting.run(self._accounts_of(drafts))
        rows = drafting.cut.rows
        if self._steps[band] % _NARROW_EVERY == 0:
            # Passes of one width can't show that a narrower one would be much cheaper.
            rows = (taken_rows + rows + 1) // 2 - taken_rows
        for draft, share in zip(adaptive, prices.shares(rows), strict=True):
            draft.nodes = draft.tree.best()[:share]

    def _accounts_of(self, drafts: Sequence[Draft]) -> dict[str, DrafterAccount]:
        used = dict.fromkeys(name for draft in drafts if draft.style for name in draft.sessions)
        names = [name for name in used if name not in self._drafters]
        names += [name for name in self._drafters if name in used]
        return {name: self._accounts[name, _band(len(drafts))] for name in names}


def _rows(drafts: Sequence[Draft]) -> int:
    return sum(1 + len(draft.nodes) for draft in drafts)


def _band(sequences: int) -> int:
    """Loads within a factor of two are learned together."""
    return (sequences - 1).bit_length()
