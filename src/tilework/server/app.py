"""The table of routes."""

import base64
import hashlib
import re
import time
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from tilework.llm import Embedder, Model
from tilework.server.access import Guard, allowed_names
from tilework.server.anthropic import Messages, TokenCount
from tilework.server.exchange import Endpoint
from tilework.server.openai import ChatCompletions, TextCompletions
from tilework.server.options import ServerOptions
from tilework.server.refusals import Refusal, as_refusal, json_response, speaks_anthropic
from tilework.server.service import Service
from tilework.server.translation import check_model


def create_app(model: Model, options: ServerOptions, embedder: Embedder | None = None) -> FastAPI:
    """An ASGI app, for any server to run or any app to mount. It needs no lifespan events."""
    service = Service(options)
    service.open(model, embedder)
    return route(service)


def route(service: Service) -> FastAPI:
    options = service.options
    # The framework makes its middleware only at the first request, too late to report a mistake.
    allowed_names(options)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, options=options)
    for kind in (HTTPException, Refusal):
        app.add_exception_handler(kind, _refuse)

    for path, answer in {
        "/v1/chat/completions": partial(service.generate, ChatCompletions),
        "/v1/completions": partial(service.generate, TextCompletions),
        "/v1/embeddings": partial(service.embed),
        "/v1/messages": partial(service.generate, Messages),
        "/v1/messages/count_tokens": partial(service.generate, TokenCount),
    }.items():
        endpoint: Any = Endpoint(path, answer, options, service.metrics, service.exchanges)
        app.add_route(path, endpoint, ["POST"])
    _add_models(app, service)
    _add_page(app)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        if service.is_ready:
            return json_response({"status": "ready"})
        return json_response({"status": "draining" if service.is_draining else "loading"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return as_refusal(error).response(request.scope)
    message = f"There is no {request.method} {request.scope['path']}. The APIs are under /v1."
    response = Refusal(error.status_code, message).response(request.scope)
    response.headers.update(error.headers or {})
    return response


def _add_models(app: FastAPI, service: Service) -> None:
    started = int(time.time())

    async def names() -> list[str]:
        has_embedder = (await service.loaded()).embedder is not None
        return service.names + [service.options.embedder_name] * has_embedder

    async def entry(name: str, request: Request) -> dict[str, Any]:
        if speaks_anthropic(request.scope):
            created = datetime.fromtimestamp(started, UTC)
            described = {"display_name": name, "created_at": created, "lifecycle": "active"}
            context = (await service.loaded()).model.context if name in service.names else None
            limits = {"max_input_tokens": context, "max_tokens": context}
            return {"id": name, "type": "model", **described, **limits}
        return {"id": name, "object": "model", "created": started, "owned_by": "tilework"}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        data = [await entry(name, request) for name in await names()]
        if speaks_anthropic(request.scope):
            ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]}
            return json_response({"data": data, "has_more": False, **ends})
        return json_response({"object": "list", "data": data})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return json_response(await entry(check_model(name, await names()), request))


def _add_page(app: FastAPI) -> None:
    """The browser is told to run only the page's own script, and to load nothing."""
    page = files(__package__).joinpath("chat.html").read_text(encoding="utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")

    @app.get("/")
    async def chat() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": "; ".join(rules)})
