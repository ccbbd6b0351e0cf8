"""Decides how much to draft and how much to verify."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import sub
from typing import NamedTuple, Protocol

from draftline.planning.calibration import Calibration
from draftline.planning.drafter import Drafter
from draftline.planning.drafter_account import DrafterAccount
from draftline.planning.tree import Node, Tree
from draftline.planning.verify_cost import VerifyCost

Clock = Callable[[], float]

_NARROW_EVERY = 24
_SMOOTHING = 0.05


class Timing(NamedTuple):
    rows: int
    context: int
    verify_seconds: float
    round_seconds: float


class Planner(Protocol):
    calibration: Calibration

    def plan(self, tree: Tree) -> list[Node]:
        """Runs the drafters, and returns the nodes to verify."""

    def learn(self, path: Sequence[Node], tokens: Sequence[int], timing: Timing) -> None:
        """Hears which token followed each node of the accepted path, and the round's time."""


class FixedPlanner:
    """Fills a chain. It neither times nor learns, so a request's rounds can be reproduced."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._drafters = drafters
        self.calibration = Calibration()

    def plan(self, tree: Tree) -> list[Node]:
        while True:
            for drafter in self._drafters:
                if frontier := drafter.frontier(tree):
                    drafter.extend(tree, frontier)
                    break
            else:
                return tree.best()

    def learn(self, path: Sequence[Node], tokens: Sequence[int], timing: Timing) -> None:
        pass


class _Prices:
    """What time is worth this round, in tokens."""

    def __init__(self, verify_seconds: list[float], tokens_per_second: float) -> None:
        self.second = tokens_per_second
        self._drafts = [tokens_per_second * (time - verify_seconds[0]) for time in verify_seconds]
        self.row = min(price / count for count, price in enumerate(self._drafts) if count)

    def best_cut(self, tree: Tree) -> tuple[float, int]:
        """The most that verifying the tree's first nodes can gain, and how many that takes."""
        expected = accumulate([node.reach for node in tree.best()], initial=0.0)
        gains = list(map(sub, expected, self._drafts))
        best = max(gains[tree.pinned.depth :])
        return best, gains.index(best, tree.pinned.depth)


class AdaptivePlanner:
    """Maximizes tokens per second: at the current rate, time has a price in tokens, and a draft
    step or a verified row is bought when it is expected to add more tokens than that."""

    def __init__(self, drafters: Sequence[Drafter], verify_cost: VerifyCost, clock: Clock) -> None:
        self._accounts = [DrafterAccount(drafter) for drafter in drafters]
        self._verify_cost = verify_cost
        self._clock = clock
        self.calibration = Calibration()
        self._rounds = 0
        # Recent averages for a round. Time is in plain passes, so that they survive throttling.
        self._round_tokens = 1.5
        self._round_passes = 1.0
        self._pass_seconds = 0.0

    def plan(self, tree: Tree) -> list[Node]:
        if not self._verify_cost.widest:
            return []
        seconds = self._verify_cost.seconds(len(tree.tokens))
        self._pass_seconds = seconds[0]
        self._limit_width(tree)
        prices = _Prices(seconds, max(1.0, self._round_tokens / self._round_passes) / seconds[0])
        for account in self._accounts:
            account.begin_round(tree.tokens)
        while any(self._try_step(account, tree, prices) for account in self._accounts):
            pass
        size = prices.best_cut(tree)[1]
        if self._rounds % _NARROW_EVERY == 0:
            # Passes of one width can't show that a narrower one would be much cheaper.
            size = max(size // 2, tree.pinned.depth)
        return tree.best()[:size]

    def learn(self, path: Sequence[Node], tokens: Sequence[int], timing: Timing) -> None:
        self._verify_cost.observe(timing.rows, timing.context, timing.verify_seconds)
        if not self._pass_seconds:
            return
        self._rounds += 1
        for node, token in zip(path, tokens, strict=True):
            # Even a proposal that wasn't verified is now known to be right or wrong.
            for child in node.children.values():
                self.calibration.learn(child.votes, node.asked, child.token == token)
        passes = min(timing.round_seconds / self._pass_seconds, 3 * self._round_passes)
        self._round_tokens += _SMOOTHING * (len(tokens) - self._round_tokens)
        self._round_passes += _SMOOTHING * (passes - self._round_passes)
        for account in self._accounts:
            accepted = sum(node.source == account.drafter.name for node in path[1:])
            account.end_round(timing.round_seconds, saved_seconds=accepted * self._pass_seconds)

    def _limit_width(self, tree: Tree) -> None:
        """Widths double from one, so that the first rounds measure the whole curve."""
        tree.max_nodes = min(tree.max_nodes, 2 * self._verify_cost.widest - 1)
        tree.max_depth = min(tree.max_depth, tree.max_nodes)

    def _try_step(self, account: DrafterAccount, tree: Tree, prices: _Prices) -> bool:
        price = prices.second * account.step_seconds + prices.row
        is_probe = account.payoff <= price
        if is_probe and not account.can_probe():
            return False
        frontier = account.drafter.frontier(tree)
        offered = sum(node.end_chance for node in frontier)
        if not frontier or not (is_probe or offered * account.payoff > price):
            return False

        began = self._clock()
        if account.is_behind:
            for _ in account.drafter.prefill(tree.tokens[:-1]):
                pass
            account.record_catch_up(self._clock() - began)
        before, caught_up = prices.best_cut(tree)[0], self._clock()
        account.drafter.extend(tree, frontier)
        ended = self._clock()
        gain = prices.best_cut(tree)[0] - before
        account.record_step(ended - caught_up, offered, won=gain + prices.row if gain > 0 else 0)
        if is_probe:
            account.probe_credit -= ended - began
        return True
