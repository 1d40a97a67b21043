"""The routes."""

import time
from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from xpu_llm.serving import token_routes
from xpu_llm.serving.anthropic import routes as anthropic_routes
from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.generation import check_open
from xpu_llm.serving.guards import Guards
from xpu_llm.serving.identity import Identity
from xpu_llm.serving.metrics import Metrics
from xpu_llm.serving.protocol import ChatRequest, CompletionRequest
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.rendering import ChatRenderer, CompletionRenderer
from xpu_llm.serving.reply import Reply, SendsReplies
from xpu_llm.serving.responses import routes as responses_routes
from xpu_llm.serving.served_model import ServedModel

_OK = {"status": "ok"}


def create_starting_app() -> ASGIApp:
    """For the time before there is a tokenizer or an engine."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        starting = ApiError("The model is downloading or loading.", status=503).response(scope["path"])
        await (JSONResponse(_OK) if scope["path"] == "/live" else starting)(scope, receive, send)

    return Identity(app)


def create_app(model: ServedModel, api_key: str | None, allowed_origins: Sequence[str]) -> ASGIApp:
    app = FastAPI(title="xpu-llm", version=version("xpu-llm"), docs_url=None, redoc_url=None)
    app.add_middleware(Guards, api_key=api_key, context=model.context)
    for kind in (ApiError, RequestValidationError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    engine, started = model.engine, int(time.time())
    gate = Gate(model, metrics := Metrics(model))

    @app.get("/health")
    async def health() -> Json:
        if engine.unhealthy is not None:
            raise ApiError(engine.unhealthy, status=503)
        return _OK

    @app.get("/live")
    async def live() -> Json:
        return _OK

    @app.get("/version")
    async def release() -> Json:
        return {"version": app.version}

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(await metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Json:
        check_open(engine)
        card = {
            "object": "model",
            "created": started,
            "owned_by": "xpu-llm",
            "max_model_len": model.context,
            "weight_bytes_per_token": model.weight_bytes_per_token,
            "kv_bytes_per_token": model.kv_bytes_per_token,
            "device": model.card.name if model.card else "cpu",
            "device_bytes_per_second": model.card and model.card.bytes_per_second,
        }
        return {"object": "list", "data": [{"id": name, **card} for name in model.names]}

    @app.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        return Reply(CompletionRenderer(model, request, await gate.completion(request)), request.stream)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        return Reply(ChatRenderer(model, request, await gate.chat(request)), request.stream)

    token_routes.add_routes(app, gate)
    responses_routes.add_routes(app, gate)
    anthropic_routes.add_routes(app, gate)
    replying: ASGIApp = SendsReplies(app)
    if allowed_origins:  # around the guards, since a browser's preflight carries no key
        replying = CORSMiddleware(replying, allowed_origins, ["*"], ["*"], expose_headers=["X-Request-Id"])
    return Identity(replying)


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error.response(path)
    if isinstance(error, RequestValidationError | ValidationError):
        return _describe(error).response(path)
    if isinstance(error, HTTPException):
        response = ApiError(f"{error.detail}: {request.method} {path}", status=error.status_code).response(
            path
        )
        response.headers.update(error.headers or {})
        return response
    return ApiError(f"The server failed: {error!r}", status=500).response(path)


def _describe(error: RequestValidationError | ValidationError) -> ApiError:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        return ApiError(
            f"The body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}."
        )
    place = (
        problem["loc"][1:] if isinstance(error, RequestValidationError) else problem["loc"]
    )  # after "body"
    param = ".".join(map(str, place))
    message = problem["msg"].removeprefix("Value error, ")
    if param:
        return ApiError(f"{param}: {message}.", param=param)
    if problem["type"] == "value_error":
        return ApiError(f"Invalid request: {message}.")
    return ApiError("The body must be a JSON object, sent with 'Content-Type: application/json'.")
