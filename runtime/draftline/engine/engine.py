"""The loop. One step is one pass of the target, for every request that runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter

from draftline.cache.pool import CachePool
from draftline.cache.recurrent import pool_for
from draftline.devices.base import Device
from draftline.engine.admission import Admission
from draftline.engine.scheduler import Batch, Scheduler
from draftline.engine.shares import Prefill, Round, Times
from draftline.engine.speculation import Speculations
from draftline.planning.bidding import Clock
from draftline.planning.drafter import Drafter
from draftline.planning.passes import forward_each, run_together
from draftline.planning.planner import Planner, Timing
from draftline.planning.round_plan import RoundPlan


@dataclass
class PassTotals:
    passes: int = 0
    segments: int = 0
    rows: int = 0


class Engine:
    """One thread steps it. Others may only call `admission.add` and `speculations.choose`."""

    def __init__(
        self, target: Device, drafters: Iterable[Drafter], clock: Clock = perf_counter
    ) -> None:
        """`drafters` are asked in order, so the cheapest comes first."""
        self.target = target
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self.pool = pool_for(target, keeps_states=True)
        self.admission = Admission(self.pool, clock)
        self.speculations = Speculations(target.limits, self.drafters)
        self.totals = PassTotals()
        self._planner = Planner(self.drafters, target.limits.pass_rows, clock)
        self._scheduler = Scheduler(target.limits, self._planner)
        self._clock = clock
        self.step_began: float | None = None
        """By `perf_counter`, while one runs, so that a pass which never ends can be noticed."""
        self.on_plans: Callable[[list[RoundPlan]], None] = lambda plans: None
        """It sees each step's, before they are verified."""

    def step(self) -> None:
        self.step_began = perf_counter()
        try:
            self._step()
        finally:
            self.step_began = None

    def _step(self) -> None:
        began = self._clock()
        # Admit: requests join and leave, and each gets a round or a chunk of its prompt.
        batch = self._scheduler.next_batch(self.admission.admit())

        # Propose: the drafters grow a tree for each round, and the planner cuts them to size.
        self._prefill_drafters(batch)
        plans = [sequence.new_plan() for sequence in batch.rounds]
        self._planner.plan(plans, batch.prompt_rows)
        self.on_plans(plans)
        rounds = _rounds(batch, plans)
        shares: list[Round | Prefill] = [*rounds]
        shares += [Prefill(request, rows) for request, rows in batch.prompts.items()]

        # Forward: the target reads its weights once for all of them.
        drafted = self._clock()
        outputs = forward_each(self.target, [share.segment for share in shares])
        verified = self._clock()

        # Accept: each round writes the drafts that the target agrees with, and one token more.
        for share, output in zip(shares, outputs, strict=True):
            with share.request.failing_alone():
                if isinstance(output, BaseException):
                    raise output
                share.accept(output)

        times = Times(began, drafted, verified, self._clock())
        if not any(share.request.error for share in shares):
            self._planner.learn(
                plans, Timing(batch.prompt_rows, verified - drafted, times.ended - began)
            )
        self._end_step(batch, shares, times)

    def fail_all(self, error: BaseException) -> None:
        for request in self.admission.take_arrivals():
            if not request.has_ended:
                request.fail(error)
                request.end_step()

    def pools(self) -> list[CachePool]:
        return [self.pool, *(drafter.pool for drafter in self.drafters.values() if drafter.pool)]

    def forget_texts(self) -> None:
        """Drops every cached prefix. No request may be running."""
        for pool in self.pools():
            pool.forget()

    def _prefill_drafters(self, batch: Batch) -> None:
        work = {session: session.catch_up() for session in batch.lagging}
        for session, error in run_together(work).items():
            batch.lagging[session].fail(error)

    def _end_step(self, batch: Batch, shares: list[Round | Prefill], times: Times) -> None:
        self.totals.passes += bool(shares)
        for share in shares:
            self.totals.segments += 1
            self.totals.rows += len(share.segment.tokens)
            if isinstance(share, Round):
                share.record_times(times)
        for request in batch.prefilling:
            request.stats.prefill_seconds += times.ended - times.began
        for request in (*batch.rounds, *batch.prefilling):
            request.end_step()


def _rounds(batch: Batch, plans: list[RoundPlan]) -> list[Round]:
    """A sequence whose drafter failed leaves the pass."""
    for sequence, plan in zip(batch.rounds, plans, strict=True):
        if plan.error:
            sequence.fail(plan.error)
    return [Round(s, plan) for s, plan in zip(batch.rounds, plans, strict=True) if not s.error]
