"""Serves the chat page's files."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Response

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("page", "answer", "markdown", "service")
    },
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, (name, kind) in _PAGE_FILES.items():
        router.add_api_route(path, _page_file(name, kind))
    return router


def _page_file(name: str, kind: str) -> Callable[[], Any]:
    content = (files("draftline.serve") / "page" / name).read_bytes()

    async def send() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return send
