"""Decides which requests hold pages: the oldest that fit, of those that somebody waits for."""

from collections import deque
from itertools import islice

from draftline.cache.pages import shared_length
from draftline.cache.pool import CachePool
from draftline.engine.request import Request
from draftline.planning.drafting import Clock

MOST_RUNNING = 32
# A shorter common prefix is cheaper to compute twice than to wait for.
_WORTH_SHARING = 16


class Admission:
    def __init__(self, pool: CachePool, clock: Clock) -> None:
        self._pool = pool
        self._clock = clock
        self._arrivals: deque[Request] = deque()
        self._requests: list[Request] = []
        """Oldest first. A paused request keeps its place."""
        self.pauses = 0

    def add(self, request: Request) -> None:
        """From any thread."""
        request.arrived_at = self._clock()
        self._arrivals.append(request)

    def requests(self) -> list[Request]:
        while self._arrivals:
            self._requests.append(self._arrivals.popleft())
        return self._requests

    def admit(self) -> list[Request]:
        """The requests that run now, oldest first, each with the pages for its next step."""
        for request in self.requests():
            if request.is_cancelled:
                request.end_step()
            elif request.is_neglected:
                request.release()
        self._requests = [request for request in self._requests if not request.has_ended]
        if self._grow_or_pause(running := self._running()):
            self._start_waiting(running)
        return self._running()

    def _running(self) -> list[Request]:
        return [request for request in self._requests if request.is_running]

    def _grow_or_pause(self, running: list[Request]) -> bool:
        """The pool drops idle pages first. After that the newest requests give theirs up."""
        count = len(running)
        for request in list(running):
            while request.is_running and not request.reserve():
                running.pop().release()
                self.pauses += 1
        return len(running) == count

    def _start_waiting(self, running: list[Request]) -> None:
        waiting = (r for r in self._requests if r.is_awaited and not r.is_running)
        for request in islice(waiting, MOST_RUNNING - len(running)):
            if self._pool.backend.is_paged and any(_waits_for(request, r) for r in running):
                continue
            if not request.open(self._pool):
                return  # nobody passes it, or a long prompt might never start
            running.append(request)
            if request.started_at is None:
                request.started_at = self._clock()


def _waits_for(request: Request, other: Request) -> bool:
    """Whether `other` is about to compute a prefix that `request` could then reuse."""
    if not other.unread_prompt:
        return False
    shared = shared_length(request.reusable_prefix(), other.tokens[:-1])
    if (
        gains := shared > other.cache.length
        and shared - other.stats.cached_tokens >= _WORTH_SHARING
    ):
        other.cache.expect_fork(shared)
    return gains
