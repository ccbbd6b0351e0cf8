"""Buys one step's draft steps: each only if it is expected to win more than its time is worth."""

from collections.abc import Callable, Mapping, Sequence

from draftline.planning.accounts import DrafterAccount
from draftline.planning.passes import Steps, run_together
from draftline.planning.prices import Prices
from draftline.planning.round_plan import RoundPlan
from draftline.planning.tree import Node

Clock = Callable[[], float]

# A session takes in so many tokens as part of a step. With more, it has to catch up first.
_USUAL_LAG = 16
# Catching up holds up every stream, so it stops after about so many tokens in one step.
_CATCH_UP_TOKENS = 128
# The rounds over which catching up must pay for itself.
_HORIZON = 128


class Bidding:
    def __init__(self, plans: Sequence[RoundPlan], prices: Prices, clock: Clock) -> None:
        self._plans = plans
        self._prices = prices
        self._clock = clock
        self.cut = prices.best_cut()
        self._caught_up = 0

    def run(self, accounts: Mapping[str, DrafterAccount]) -> None:
        """After each step it starts again from the first drafter, which is the cheapest."""
        while any(self._try_step(name, account) for name, account in accounts.items()):
            pass

    def _try_step(self, name: str, account: DrafterAccount) -> bool:
        lags = {
            d: d.sessions[name].lag() for d in self._plans if name in d.sessions and not d.error
        }
        if not lags:
            return False
        second, row = self._prices.second, self._prices.next_row(self.cut.rows)
        # What a step at every root would win for each sequence, less its share of the price.
        surplus = account.payoff - row - second * account.step_seconds(len(lags)) / len(lags)
        if surplus <= 0:
            return self._probe(name, account, lags, row)

        further = second * (account.step_seconds(2) - account.step_seconds(1))
        frontiers, gain = {}, further - second * account.step_seconds(1)
        for plan, lag in lags.items():
            if lag > _USUAL_LAG:
                price = second * account.catch_up_seconds(lag)
                is_worth_it = price < surplus * min(plan.remaining, _HORIZON)
                if not (is_worth_it and self._catch_up(name, account, plan)):
                    continue
            frontier = plan.sessions[name].frontier(plan.tree)
            if frontier and (own := _offered(frontier) * account.payoff - row - further) > 0:
                frontiers[plan] = frontier
                gain += own
        if not frontiers or gain <= 0:
            return False
        self._step(name, account, frontiers, row)
        return True

    def _probe(
        self, name: str, account: DrafterAccount, lags: Mapping[RoundPlan, int], row: float
    ) -> bool:
        """One step for one sequence, paid from the drafter's credit."""
        plan = min(lags, key=lags.__getitem__)
        if not account.can_probe(lags[plan]):
            return False
        began, frontier = self._clock(), []
        if lags[plan] <= _USUAL_LAG or self._catch_up(name, account, plan):
            frontier = plan.sessions[name].frontier(plan.tree)
        if frontier:
            self._step(name, account, {plan: frontier}, row)
        account.probe_credit -= self._clock() - began
        return bool(frontier)

    def _catch_up(self, name: str, account: DrafterAccount, plan: RoundPlan) -> bool:
        """Whether the session is now ready to step. If not, it goes on in a later round."""
        session = plan.sessions[name]
        while session.reserve() and (lag := session.lag()) > _USUAL_LAG:
            if self._caught_up >= _CATCH_UP_TOKENS:
                break
            began = self._clock()
            _run({plan: session.catch_up()})
            if plan.error:
                return False
            account.record_catch_up(self._clock() - began, tokens := lag - session.lag())
            self._caught_up += tokens
        return session.lag() <= _USUAL_LAG

    def _step(
        self,
        name: str,
        account: DrafterAccount,
        frontiers: Mapping[RoundPlan, list[Node]],
        row: float,
    ) -> None:
        offered, began = sum(map(_offered, frontiers.values())), self._clock()
        _run({d: d.sessions[name].extend(d.tree, nodes) for d, nodes in frontiers.items()})
        seconds, before, self.cut = self._clock() - began, self.cut, self._prices.best_cut()
        gain = self.cut.gain - before.gain
        won = gain + row * min(len(frontiers), self.cut.rows) if gain > 0 else 0
        account.record_step(seconds, len(frontiers), offered, won)


def fill_chains(plans: Sequence[RoundPlan]) -> None:
    """For a fixed K. It neither times nor learns, so a request's rounds can be reproduced."""
    _run({plan: _fill_chain(plan) for plan in plans})


def _fill_chain(plan: RoundPlan) -> Steps:
    while True:
        for session in plan.sessions.values():
            if frontier := session.frontier(plan.tree):
                yield from session.extend(plan.tree, frontier)
                break
        else:
            plan.nodes = plan.tree.best()
            return


def _run(work: Mapping[RoundPlan, Steps]) -> None:
    for plan, error in run_together(work).items():
        plan.error = error


def _offered(frontier: list[Node]) -> float:
    return sum(node.end_chance for node in frontier)
