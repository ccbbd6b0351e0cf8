"""Serves the chat page's files, and lays out the Markdown of its answers."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, Request, Response

from draftline.serve.body import parse_body, read_body
from draftline.serve.delivery import json_response
from draftline.serve.errors import ApiError, as_api_error
from draftline.serve.page.layout import lay_out
from draftline.serve.protocols.common import Strict

MARKDOWN_CHARACTERS = 2**16
_WAITING_LAYOUTS = 16
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _MarkdownRequest(Strict):
    text: str


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for file in (files("draftline.serve") / "page").iterdir():
        if kind := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/{file.name}"
            router.add_api_route(path, _page_file(file.read_bytes(), kind))
    return router


def page_api_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    # One thread of its own, so that layouts never hold the threads that start answers.
    executor = ThreadPoolExecutor(1, "markdown")
    places = asyncio.Semaphore(_WAITING_LAYOUTS)

    @router.post("/markdown")
    async def markdown(request: Request) -> Response:
        content = await read_body(request)
        if places.locked():
            raise ApiError("too many texts are waiting for a layout", status=429, code="queue_full")
        async with places:
            return await asyncio.wrap_future(executor.submit(_layout_response, content))

    return router


def _page_file(content: bytes, kind: str) -> Callable[[], Any]:
    async def send() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return send


def _layout_response(content: bytes) -> Response:
    text = parse_body(content, _MarkdownRequest).text
    if len(text) > MARKDOWN_CHARACTERS:
        message = f"text is over the limit of {MARKDOWN_CHARACTERS} characters"
        raise ApiError(message, "text", status=413, code="text_too_long")
    try:
        return json_response({"blocks": lay_out(text)})
    except Exception as error:
        raise as_api_error(error) from None
