"""Sends a request's answers, and cancels them if the client leaves."""

import asyncio
import json
from collections.abc import Iterable, Mapping

from fastapi import Response
from starlette.types import Receive, Scope, Send

from draftline.serve.errors import ApiError
from draftline.serve.protocols import anthropic
from draftline.serve.protocols.common import Ending, Json, Reply, Round
from draftline.serve.worker import Job, Worker

# Proxies close a stream that is silent for about a minute, as it can be in the queue or in prefill.
_KEEP_ALIVE_SECONDS = 15
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_dump(body), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    body = anthropic.error_body(error) if path.startswith("/v1/messages") else error.body()
    return json_response(body, error.status, _ERROR_HEADERS.get(error.status))


class Delivery(Response):
    """Starlette's own responses notice a disconnect only when they next write, if at all."""

    def __init__(self, worker: Worker, jobs: list[Job], reply: Reply, *, streams: bool) -> None:
        super().__init__()
        self._worker = worker
        self._jobs = jobs
        self._events = jobs[0].events
        self._reply = reply
        self._streams = streams
        self._endings: list[Ending] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._streams:
                await self._stream(send)
            else:
                await (await self._collect(scope["path"]))(scope, receive, send)
        finally:
            watcher.cancel()
            self._cancel()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        for job in self._jobs:
            self._worker.cancel(job)

    def _record(self, ending: Ending) -> None:
        self._endings = sorted([*self._endings, ending], key=lambda each: each.answer)

    async def _collect(self, path: str) -> Response:
        while len(self._endings) < len(self._jobs):
            event = await self._events.get()
            if isinstance(event, ApiError):
                return error_response(event, path)
            if isinstance(event, Ending):
                self._record(event)
        return json_response(await asyncio.to_thread(self._reply.whole, self._endings))

    async def _stream(self, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        reply = self._reply
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(self._frame(reply.first_events()))
        last: Iterable[Json] | None = None
        while last is None:
            arrival = asyncio.ensure_future(self._events.get())
            while not (await asyncio.wait([arrival], timeout=_KEEP_ALIVE_SECONDS))[0]:
                await write(": waiting\n\n")
            if isinstance(event := arrival.result(), ApiError):
                last = [reply.error_event(event)]
            elif isinstance(event, Round):
                await write(self._frame(reply.events(event)))
            else:
                self._record(event)
                await write(self._frame(reply.end_events(event)))
                if len(self._endings) == len(self._jobs):
                    last = reply.last_events(self._endings)
        await write(self._frame(last) + ("" if reply.names_events else "data: [DONE]\n\n"), False)

    def _frame(self, events: Iterable[Json]) -> str:
        names = self._reply.names_events
        return "".join(
            (f"event: {event['type']}\n" if names else "") + f"data: {_dump(event)}\n\n"
            for event in events
        )


def _dump(body: Json) -> str:
    """In ASCII, since some clients split lines at U+2028 and its kin."""
    return json.dumps(body, separators=(",", ":"))
