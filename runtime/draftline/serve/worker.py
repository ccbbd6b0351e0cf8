"""Hands a bounded number of requests to the engine, and their rounds to the event loop."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter

from draftline.api.pipeline import Pipeline
from draftline.api.stream import Stream, follow
from draftline.engine.engine import Engine
from draftline.engine.results import Chunk
from draftline.engine.sequence import Sequence
from draftline.serve import limits
from draftline.serve.errors import ApiError, as_api_error
from draftline.serve.metrics import Metrics
from draftline.serve.protocols.common import Ending, Round

_log = logging.getLogger(__name__)
_PROGRESS = ("new_tokens", "rounds", "drafted", "accepted", "decode_seconds")
"""The statistics that each round carries."""


Events = asyncio.Queue[Round | Ending | ApiError]


@dataclass(eq=False)
class Job:
    """One of a request's answers."""

    id: str
    answer: int
    stream: Stream
    events: Events
    """Shared by the request's jobs. The context bounds it, so no reader delays the model."""
    arrived: float = field(default_factory=perf_counter)
    cancelled: bool = False


class Worker:
    def __init__(
        self, pipeline: Pipeline, engine: Engine, max_queue: int, metrics: Metrics
    ) -> None:
        self._engine = engine
        self._answers_probes = True
        self.draining = False
        self._pipeline = pipeline
        self._max_queue = max_queue
        self._metrics = metrics
        self._prober = ThreadPoolExecutor(1, "health")
        self.threads = ThreadPoolExecutor(max_queue + 1, "request")
        """One for each place, so that a request that is slow to encode delays no other."""
        self._arriving = 0
        self._undelivered: set[str] = set()
        self._jobs: dict[Job, Sequence] = {}
        metrics.queue_depth.set_function(lambda: self._count(running=False))
        metrics.running.set_function(lambda: self._count(running=True))
        self._probe()

    @property
    def load(self) -> int:
        """The requests that aren't answered yet."""
        return self._arriving + len({job.id for job in self._jobs})

    @property
    def status(self) -> str:
        began = self._engine.step_began
        if began is not None and perf_counter() - began > limits.STEP_SECONDS:
            return "stuck"
        return "ok" if self._answers_probes else "failed"

    @contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place in the queue while a request is checked and encoded."""
        if self.draining:
            raise _stopping()
        if self._arriving + len(self._undelivered | {j.id for j in self._jobs}) > self._max_queue:
            message = f"the queue is full, at {self._max_queue} requests; try again shortly"
            raise ApiError(message, status=429, code="queue_full")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def submit(self, job: Job) -> None:
        """The engine wakes the event loop once a round, not once a token."""
        loop = asyncio.get_running_loop()

        def on_loop(call: Callable[..., None], *arguments: object) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is left to tell
                loop.call_soon_threadsafe(call, job, *arguments)

        def on_round(chunks: list[Chunk], sequence: Sequence) -> None:
            progress = {name: getattr(sequence.stats, name) for name in _PROGRESS}
            on_loop(self._deliver, Round(job.answer, chunks, progress, sequence.scores))

        self._undelivered.add(job.id)
        self._jobs[job] = follow(job.stream, on_round, on_end=lambda: on_loop(self._ended))

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        job.stream.close()
        if job in self._jobs and self._jobs[job].started_at is None:
            self._finish(job, None)  # its place needn't wait for the pass in progress

    def delivered(self, job: Job) -> None:
        """Until then, an answer takes memory, and so keeps its request's place."""
        self._undelivered.discard(job.id)

    def cancel_all(self) -> None:
        for job in list(self._jobs):
            self.cancel(job)

    def close(self) -> None:
        self._prober.shutdown()
        self.threads.shutdown(wait=False)

    def _count(self, *, running: bool) -> int:
        return sum((s.is_running or s.has_ended) == running for s in self._jobs.values())

    def _deliver(self, job: Job, event: Round) -> None:
        if event.progress["rounds"] == 1:
            self._metrics.first_token.observe(perf_counter() - job.arrived)
        job.events.put_nowait(event)
        self._answers_probes = True

    def _ended(self, job: Job) -> None:
        if job not in self._jobs:
            return
        failure = self._jobs[job].error
        error = as_api_error(failure) if failure else None
        if error and error.status >= 500:
            checked = asyncio.get_running_loop().run_in_executor(self._prober, self._check_health)
            checked.add_done_callback(lambda _: self._finish(job, error))
        else:
            self._finish(job, error)

    def _finish(self, job: Job, error: ApiError | None) -> None:
        if not (sequence := self._jobs.pop(job, None)):
            return
        if sequence.started_at is not None:
            self._metrics.queue_seconds.observe(sequence.started_at - job.arrived)
        result = sequence.result()
        outcome = "error" if error else "cancelled" if job.cancelled else result.finish_reason
        stats = result.stats
        # A client that is still there for a cancelled answer was cut off by a second signal.
        chunks, stop = sequence.answer.chunks, sequence.answer.reader.stopped
        ending = Ending(job.answer, chunks, result, stop, sequence.scores)
        job.events.put_nowait(error or (_stopping() if job.cancelled else ending))
        self._metrics.requests.labels(outcome).inc()
        self._metrics.record(stats)
        _log.info(
            f"{job.id} {outcome}: {stats.prompt_tokens} prompt tokens, {stats.cached_tokens} "
            f"cached; {stats.new_tokens} new at {stats.tokens_per_second:.1f} per second, "
            f"{stats.tokens_per_round:.2f} per round"
        )

    def _check_health(self) -> None:
        try:
            self._probe()
        except BaseException:
            _log.error("the model failed a second time, on a one-token prompt; /health is now 503")
            self._answers_probes = False
        else:
            self._answers_probes = True

    def _probe(self) -> None:
        self._pipeline.generate([0], max_tokens=1)


def _stopping() -> ApiError:
    return ApiError("the service is stopping; try again", status=503, code="shutting_down")
