"""One thread runs the model, behind a bounded queue. All else here runs on the event loop."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from draftline.api.pipeline import Pipeline
from draftline.api.stream import Stream, by_round
from draftline.engine.results import Chunk, Result
from draftline.serve.errors import ApiError, as_api_error
from draftline.serve.metrics import Metrics
from draftline.serve.replies import Json, progress_of

_log = logging.getLogger(__name__)


class Round(NamedTuple):
    chunks: list[Chunk]
    progress: Json


@dataclass(eq=False)
class Job:
    id: str
    stream: Stream
    events: asyncio.Queue[Round | Result | ApiError] = field(default_factory=asyncio.Queue)
    """Rounds, and then one of the others. The context bounds it, so no reader delays the model."""
    arrived: float = field(default_factory=perf_counter)
    cancelled: bool = False


class Worker:
    def __init__(self, pipeline: Pipeline, max_queue: int, metrics: Metrics) -> None:
        self.healthy = True
        self.draining = False
        self._pipeline = pipeline
        self._max_queue = max_queue
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "model")
        self._arriving = 0
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        metrics.queue_depth.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: self._running is not None)
        self._thread.submit(self._probe).result()

    @property
    def load(self) -> int:
        return self._arriving + len(self._waiting) + (self._running is not None)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place in the queue while a request is checked and encoded."""
        if self.draining:
            raise _stopping()
        if self.load > self._max_queue:
            message = f"the queue is full, at {self._max_queue} requests; try again shortly"
            raise ApiError(message, status=429, code="queue_full")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        self._start_next()

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        job.stream.close()
        if job in self._waiting:
            self._waiting.remove(job)
            self._finish(job, None)

    def cancel_all(self) -> None:
        for job in filter(None, [*self._waiting, self._running]):
            self.cancel(job)

    def close(self) -> None:
        self._thread.shutdown()

    def _start_next(self) -> None:
        if self._running or not self._waiting:
            return
        job = self._running = self._waiting.popleft()
        self._metrics.queue_seconds.observe(perf_counter() - job.arrived)
        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._thread, self._decode, job, loop).add_done_callback(self._ended)

    def _ended(self, decoded: "asyncio.Future[ApiError | None]") -> None:
        job, self._running = self._running, None
        self._start_next()
        if job:
            self._finish(job, decoded.result())

    def _finish(self, job: Job, error: ApiError | None) -> None:
        result = job.stream.result
        outcome = "error" if error else "cancelled" if job.cancelled else result.finish_reason
        stats = result.stats
        # A client that is still there for a cancelled answer was cut off by a second signal.
        job.events.put_nowait(error or (_stopping() if job.cancelled else result))
        self._metrics.requests.labels(outcome).inc()
        self._metrics.record(stats)
        _log.info(
            f"{job.id} {outcome}: {stats.prompt_tokens} prompt tokens, {stats.cached_tokens} "
            f"cached; {stats.new_tokens} new at {stats.tokens_per_second:.1f} per second, "
            f"{stats.tokens_per_round:.2f} per round"
        )

    def _decode(self, job: Job, loop: asyncio.AbstractEventLoop) -> ApiError | None:
        """On the model's thread. It wakes the event loop once a round, not once a token."""
        try:
            for chunks, stats in by_round(job.stream):
                if stats.rounds == 1:
                    self._metrics.first_token.observe(perf_counter() - job.arrived)
                loop.call_soon_threadsafe(job.events.put_nowait, Round(chunks, progress_of(stats)))
                self.healthy = True
        except BaseException as failure:  # a panic in a Rust library is not an Exception
            job.stream.close()
            error = as_api_error(failure)
            if error.status >= 500:
                self._check_health()
            return error
        return None

    def _check_health(self) -> None:
        try:
            self._probe()
        except BaseException:
            _log.error("the model failed a second time, on a one-token prompt; /health is now 503")
            self.healthy = False
        else:
            self.healthy = True

    def _probe(self) -> None:
        self._pipeline.generate([0], max_tokens=1)


def _stopping() -> ApiError:
    return ApiError("the service is stopping; try again", status=503, code="shutting_down")
