"""Sends a job's answer, and cancels the job if the client leaves."""

import asyncio
import json
from collections.abc import Iterable, Mapping

from fastapi import Response
from starlette.types import Receive, Scope, Send

from draftline.engine.results import Chunk, Result
from draftline.serve.errors import ApiError
from draftline.serve.replies import Json, Reply
from draftline.serve.worker import Job, Round, Worker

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


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, _ERROR_HEADERS.get(error.status))


class Delivery(Response):
    """Starlette's own responses notice a disconnect only when they next write, if at all."""

    def __init__(self, worker: Worker, job: Job, reply: Reply) -> None:
        super().__init__()
        self._worker = worker
        self._job = job
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._reply.streams:
                await self._stream(send)
            else:
                await (await self._collect())(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.cancel(self._job)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(self._job)

    async def _collect(self) -> Response:
        chunks: list[Chunk] = []
        while isinstance(event := await self._job.events.get(), Round):
            chunks += event.chunks
        if isinstance(event, ApiError):
            return error_response(event)
        return json_response(self._reply.whole(chunks, event))

    async def _stream(self, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        arrival = asyncio.ensure_future(self._job.events.get())
        while not (await asyncio.wait([arrival], timeout=_KEEP_ALIVE_SECONDS))[0]:
            await write(": waiting\n\n")
        event = arrival.result()
        while isinstance(event, Round):
            await write(_frame(self._reply.events(*event)))
            event = await self._job.events.get()
        last = self._reply.last_events(event) if isinstance(event, Result) else [event.body()]
        await write(_frame(last) + "data: [DONE]\n\n", more=False)


def _frame(events: Iterable[Json]) -> str:
    return "".join(f"data: {_dump(event)}\n\n" for event in events)


def _dump(body: Json) -> str:
    """In ASCII, since some clients split lines at U+2028 and its kin."""
    return json.dumps(body, separators=(",", ":"))
