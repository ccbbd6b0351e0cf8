"""Keeps connections from using up the process's descriptors, its memory or its patience."""

import asyncio
import logging
import sys
from typing import NamedTuple

from uvicorn.protocols.http.h11_impl import H11Protocol

from draftline.serve import limits

_log = logging.getLogger(__name__)
_OWN_DESCRIPTORS = 64
_LONGEST_BACKLOG = 2048


class Room(NamedTuple):
    connections: int
    backlog: int
    """As many again as this may be open to get their 503, and the loop accepts three such
    batches before it can close any."""


def find_room(max_queue: int) -> Room:
    """It raises the process's own limit as far as it must, and may."""
    wanted = limits.CONNECTIONS + max_queue
    if sys.platform == "win32":
        return Room(wanted, _LONGEST_BACKLOG)
    import resource

    needed = _OWN_DESCRIPTORS + wanted + 4 * _LONGEST_BACKLOG
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    available = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    if soft != resource.RLIM_INFINITY and soft < available:
        resource.setrlimit(resource.RLIMIT_NOFILE, (available, hard))
    spare = max(available - _OWN_DESCRIPTORS, 8)
    connections = min(wanted, spare // 2)
    if connections < wanted:
        _log.warning(
            "this process may open %d files, so it takes %d connections", hard, connections
        )
    return Room(connections, (spare - connections) // 4)


class ImpatientProtocol(H11Protocol):
    """Uvicorn would wait for ever for a request's headers, and for a client to read its reply."""

    _header_timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > (self.limit_concurrency or 0) + self.config.backlog:
            transport.abort()
            return
        transport.set_write_buffer_limits(high=0)  # so that any unsent byte starts the timer
        self._time_headers()

    def data_received(self, data: bytes) -> None:
        earlier = self.cycle
        super().data_received(data)
        if self.cycle is not earlier and self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
        elif self.cycle is earlier and (earlier is None or earlier.response_complete):
            self._time_headers()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reader_timer = self.loop.call_later(limits.UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reader_timer:
            self._reader_timer.cancel()

    def _time_headers(self) -> None:
        if not self._header_timer:
            self._header_timer = self.loop.call_later(limits.HEADER_SECONDS, self.transport.close)
