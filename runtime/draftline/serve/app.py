"""The routes."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from draftline.api.stream import Stream
from draftline.serve.body import Body, parse_body, read_body
from draftline.serve.delivery import Delivery, error_response, json_response
from draftline.serve.errors import ApiError, as_api_error
from draftline.serve.metrics import Metrics
from draftline.serve.model import ServedModel
from draftline.serve.replies import Reply
from draftline.serve.schema import ChatRequest, CompletionRequest
from draftline.serve.worker import Job, Worker

_SCHEMAS = "#/components/schemas/"
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(model: ServedModel, worker: Worker, metrics: Metrics, key: str | None) -> FastAPI:
    # FastAPI's documentation pages load scripts from a CDN.
    app = FastAPI(title="Draftline", version=version("draftline"), docs_url=None, redoc_url=None)
    guards = [] if key is None else [Depends(_key_check(key))]
    app.include_router(_openai_routes(model, worker), prefix="/v1", dependencies=guards)
    app.include_router(_status_routes(worker, metrics))
    for path, (name, kind) in _PAGE_FILES.items():
        app.add_api_route(path, _page_file(name, kind), include_in_schema=False)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        metrics.refused.labels(error.status).inc()
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
        body = ApiError(message, status=error.status_code).body()
        return json_response(body, error.status_code, error.headers)

    _, schemas = models_json_schema(
        [(ChatRequest, "validation"), (CompletionRequest, "validation")],
        ref_template=_SCHEMAS + "{model}",
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _openai_routes(model: ServedModel, worker: Worker) -> APIRouter:
    router = APIRouter()
    card = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "draftline",
        "max_model_len": model.pipeline.max_context,
        "drafters": model.pipeline.drafters,
    }

    async def answer(
        request: Request, kind: type[Body], start: Callable[[Body], tuple[Stream, Reply]]
    ) -> Response:
        content = await read_body(request)
        with worker.place():
            try:
                stream, reply = await asyncio.to_thread(lambda: start(parse_body(content, kind)))
            except Exception as error:
                raise as_api_error(error) from None
            job = Job(reply.id, stream)
            worker.submit(job)
        return Delivery(worker, job, reply)

    @router.post("/chat/completions", openapi_extra=_takes(ChatRequest))
    async def create_chat_completion(request: Request) -> Response:
        return await answer(request, ChatRequest, model.chat)

    @router.post("/completions", openapi_extra=_takes(CompletionRequest))
    async def create_completion(request: Request) -> Response:
        return await answer(request, CompletionRequest, model.complete)

    @router.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name != model.name:
            message = f"this service has only the model '{model.name}'"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return json_response(card)

    return router


def _status_routes(worker: Worker, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    def report(status: str) -> Response:
        return json_response({"status": status}, 200 if status == "ok" else 503)

    @router.get("/health")
    async def health() -> Response:
        return report("ok" if worker.healthy else "failed")

    @router.get("/ready")
    async def ready() -> Response:
        return report("draining") if worker.draining else await health()

    @router.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _key_check(key: str) -> Callable[[Request], Any]:
    # Digests have one length, so the comparison hides the key's too.
    expected = hashlib.sha256(key.encode()).digest()

    async def check(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(given.strip().encode()).digest()
        if not hmac.compare_digest(digest, expected) or scheme.lower() != "bearer":
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(message, status=401, code="invalid_api_key")

    return check


def _page_file(name: str, kind: str) -> Callable[[], Any]:
    content = (files("draftline.serve") / "page" / name).read_bytes()

    async def send() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return send


def _takes(kind: type) -> dict[str, Any]:
    """The routes read their own bodies, to hold them to the limits, so FastAPI can't tell."""
    content = {"application/json": {"schema": {"$ref": _SCHEMAS + kind.__name__}}}
    return {"requestBody": {"required": True, "content": content}}
