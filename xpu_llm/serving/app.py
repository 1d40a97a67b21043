"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.generation import Generation, ServedModel, check_open, queue_full
from xpu_llm.serving.guards import Guards
from xpu_llm.serving.identity import Identity
from xpu_llm.serving.protocol import ChatRequest, CompletionRequest, GenerationRequest
from xpu_llm.serving.rendering import ChatRenderer, CompletionRenderer, Json, Renderer
from xpu_llm.serving.reply import Reply, SendsReplies

R = TypeVar("R", bound=GenerationRequest)
_OK = {"status": "ok"}


def create_starting_app() -> ASGIApp:
    """For the time before there is a tokenizer or an engine."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        starting = ApiError("The model is downloading or loading.", status=503).response()
        await (JSONResponse(_OK) if scope["path"] == "/live" else starting)(scope, receive, send)

    return Identity(app)


def create_app(model: ServedModel, api_key: str | None) -> ASGIApp:
    app = FastAPI(title="xpu-llm", version=version("xpu-llm"), docs_url=None, redoc_url=None)
    app.add_middleware(Guards, api_key=api_key, context=model.context)
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    engine, started = model.engine, int(time.time())
    # Off the event loop, so that a long prompt stalls no stream; one thread, so that memory is bounded.
    tokenizing = ThreadPoolExecutor(1, "tokenizer")
    being_prepared = 0

    async def answer(request: R, prepare: Callable[[R], Generation], renderer: type[Renderer]) -> Response:
        nonlocal being_prepared
        check_open(engine)
        if request.model and request.model not in model.names:
            message = f"The model {request.model!r} does not exist. This server has {model.names[0]!r}."
            raise ApiError(message, status=404, param="model", code="model_not_found")
        if being_prepared >= engine.jobs.free_places:
            raise queue_full(engine)
        being_prepared += 1
        try:
            generation = await asyncio.get_running_loop().run_in_executor(tokenizing, prepare, request)
        finally:
            being_prepared -= 1
        generation.start()
        return Reply(renderer(model, request, generation), request.stream)

    @app.get("/health")
    async def health() -> Json:
        if engine.unhealthy is not None:
            raise ApiError(engine.unhealthy, status=503)
        return _OK

    @app.get("/live")
    async def live() -> Json:
        return _OK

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
        return await answer(request, model.completion, CompletionRenderer)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        return await answer(request, model.chat, ChatRenderer)

    return Identity(SendsReplies(app))


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return _describe(error).response()
    if isinstance(error, HTTPException):
        response = ApiError(
            f"{error.detail}: {request.method} {request.url.path}", status=error.status_code
        ).response()
        response.headers.update(error.headers or {})
        return response
    return ApiError(f"The server failed: {error!r}", status=500).response()


def _describe(error: RequestValidationError) -> ApiError:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        return ApiError(
            f"The body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][-1]}."
        )
    param = ".".join(map(str, problem["loc"][1:]))
    message = problem["msg"].removeprefix("Value error, ")
    if param:
        return ApiError(f"{param}: {message}.", param=param)
    if problem["type"] == "value_error":
        return ApiError(f"Invalid request: {message}.")
    return ApiError("The body must be a JSON object, sent with 'Content-Type: application/json'.")
