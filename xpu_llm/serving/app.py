"""The routes."""

import time
from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from xpu_llm.frontend.errors import ApiError, as_api_error
from xpu_llm.frontend.generation import check_open
from xpu_llm.frontend.pooling.model import PoolingModel, what_it_does
from xpu_llm.frontend.protocol.requests import ChatRequest, CompletionRequest
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.memory.pooling import MORE_TEXT_BYTES
from xpu_llm.serving import token_routes
from xpu_llm.serving.anthropic import routes as anthropic_routes
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.http.errors import error_response
from xpu_llm.serving.http.guards import Guards
from xpu_llm.serving.http.identity import Identity
from xpu_llm.serving.json_writing import json_bytes
from xpu_llm.serving.metrics import Metrics
from xpu_llm.serving.openai.rendering import ChatRenderer, CompletionRenderer
from xpu_llm.serving.pooling import routes as pooling_routes
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import GeneratedReply, Reply
from xpu_llm.serving.responses import routes as responses_routes

_OK = {"status": "ok"}
_GENERATION_PATHS = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
)


def create_starting_app(hosts: frozenset[str]) -> ASGIApp:
    """For the time before there is a tokenizer or an engine."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        starting = ApiError("The model is downloading or loading.", status=503)
        response = JSONResponse(_OK) if scope["path"] == "/live" else error_response(starting, scope)
        await response(scope, receive, send)

    return Identity(Guards(app, hosts, api_key=None))


def create_app(
    model: ServedModel,
    pooling: PoolingModel | None,
    hosts: frozenset[str],
    api_key: str | None,
    allowed_origins: Sequence[str],
) -> ASGIApp:
    app = FastAPI(title="xpu-llm", version=version("xpu-llm"), openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    metrics = Metrics(model)
    _add_information(app, model, metrics)
    if pooling is None:
        gate = Gate(app, model, metrics)
        _add_generation(gate)
    else:
        gate = Gate(
            app, model, metrics, more_text_bytes=MORE_TEXT_BYTES, more_reply_bytes=pooling.batches_bytes
        )
        pooling_routes.add_routes(gate, pooling, metrics)
    token_routes.add_routes(gate)
    _refuse_the_others(app, gate, pooling)

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return Response(json_bytes(_description(app, gate)), media_type="application/json")

    guarded: ASGIApp = Guards(gate, hosts, api_key)
    if allowed_origins:  # around the guards, since a browser's preflight carries no key
        guarded = CORSMiddleware(guarded, allowed_origins, ["*"], ["*"], expose_headers=["X-Request-Id"])
    return Identity(guarded)


def _add_generation(gate: Gate) -> None:
    model = gate.model

    @gate.post("/v1/completions", CompletionRequest)
    def completions(request: CompletionRequest, headers: Headers) -> Reply:
        return GeneratedReply(CompletionRenderer(model, request, model.completion(request)), request.stream)

    @gate.post("/v1/chat/completions", ChatRequest)
    def chat_completions(request: ChatRequest, headers: Headers) -> Reply:
        return GeneratedReply(ChatRenderer(model, request, model.chat(request)), request.stream)

    for module in (responses_routes, anthropic_routes):
        module.add_routes(gate)


def _refuse_the_others(app: FastAPI, gate: Gate, pooling: PoolingModel | None) -> None:
    """The routes for other kinds of model, whatever the body holds."""
    reason = what_it_does(
        pooling.spec if pooling else None,
        "/v1/chat/completions",
        pooling_routes.EMBEDDING_PATH,
        "/v1/rerank or /v1/score",
        "--runner pooling",
    )

    async def refuse(request: Request) -> Response:
        raise ApiError(reason)

    for path in (*_GENERATION_PATHS, *pooling_routes.PATHS):
        if path not in gate.routes:
            app.add_route(path, refuse, ["POST"], include_in_schema=False)


def _add_information(app: FastAPI, model: ServedModel, metrics: Metrics) -> None:
    engine, started = model.engine, int(time.time())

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
        return {"object": "list", "data": [await one_model(name) for name in model.all_names]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_open(engine)
        model.check_name(name)
        if not name:
            return await models()
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "xpu-llm",
            "parent": None if name in model.names else model.names[0],  # of an adapter
            "max_model_len": model.context,
            "weight_bytes_per_token": model.weight_bytes_per_token,
            "kv_bytes_per_token": model.kv_bytes_per_token,
            "device": model.gpu.name if model.gpu else "cpu",
            "device_bytes_per_second": model.gpu and model.gpu.bytes_per_second,
        }


def _description(app: FastAPI, gate: Gate) -> Json:
    """OpenAPI: FastAPI's routes, and the gate's. It is made once."""
    if (described := app.openapi())["paths"].keys().isdisjoint(gate.routes):
        kinds = [kind for kind, _ in gate.routes.values()]
        references, schemas = models_json_schema(
            [(kind, "validation") for kind in kinds], ref_template="#/components/schemas/{model}"
        )
        described.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        for path, kind in zip(gate.routes, kinds, strict=True):
            content = {"application/json": {"schema": references[kind, "validation"]}}
            described["paths"][path] = {
                "post": {
                    "requestBody": {"required": True, "content": content},
                    "responses": {"200": {"description": "The reply."}},
                }
            }
    return described


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error), request.scope)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = error_response(ApiError(message, status=error.status_code), request.scope)
    response.headers.update(error.headers or {})
    return response
