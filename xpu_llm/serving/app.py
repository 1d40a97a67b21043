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
from xpu_llm.frontend.protocol.requests import ChatRequest, CompletionRequest
from xpu_llm.serving import token_routes
from xpu_llm.serving.anthropic import routes as anthropic_routes
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.http.errors import error_response
from xpu_llm.serving.http.guards import Guards
from xpu_llm.serving.http.identity import Identity
from xpu_llm.serving.json_writing import json_bytes
from xpu_llm.serving.metrics import exposition
from xpu_llm.serving.models import Model, Models
from xpu_llm.serving.ollama import routes as ollama_routes
from xpu_llm.serving.openai.rendering import ChatRenderer, CompletionRenderer
from xpu_llm.serving.page import routes as page_routes
from xpu_llm.serving.pooling import routes as pooling_routes
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import GeneratedReply, Reply
from xpu_llm.serving.responses import routes as responses_routes

_OK = {"status": "ok"}


def create_starting_app(hosts: frozenset[str]) -> ASGIApp:
    """For the time before there is a tokenizer or an engine."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        starting = ApiError("The model is downloading or loading.", status=503)
        response = JSONResponse(_OK) if scope["path"] == "/live" else error_response(starting, scope)
        await response(scope, receive, send)

    return Identity(Guards(app, hosts, api_key=None))


def create_app(
    models: Models, hosts: frozenset[str], api_key: str | None, allowed_origins: Sequence[str]
) -> ASGIApp:
    app = FastAPI(title="xpu-llm", version=version("xpu-llm"), openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    _add_information(app, models)
    _add_generation(gate := Gate(app, models))
    for module in (responses_routes, anthropic_routes, pooling_routes, token_routes):
        module.add_routes(gate)
    ollama_routes.add_routes(app, gate)
    page_routes.add_routes(app, gate)

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return Response(json_bytes(_description(app, gate)), media_type="application/json")

    guarded: ASGIApp = Guards(gate, hosts, api_key)
    if allowed_origins:  # around the guards, since a browser's preflight carries no key
        guarded = CORSMiddleware(guarded, allowed_origins, ["*"], ["*"], expose_headers=["X-Request-Id"])
    return Identity(guarded)


def _add_generation(gate: Gate) -> None:
    @gate.post("/v1/completions", CompletionRequest)
    def completions(model: Model, request: CompletionRequest, headers: Headers) -> Reply:
        served = model.served
        return GeneratedReply(CompletionRenderer(served, request, served.completion(request)), request.stream)

    @gate.post("/v1/chat/completions", ChatRequest)
    def chat_completions(model: Model, request: ChatRequest, headers: Headers) -> Reply:
        return GeneratedReply(ChatRenderer(model.served, request, model.served.chat(request)), request.stream)


def _add_information(app: FastAPI, models: Models) -> None:
    started = int(time.time())

    @app.get("/health")
    async def health() -> Json:
        if models.unhealthy is not None:
            raise ApiError(models.unhealthy, status=503)
        return _OK

    @app.get("/live")
    async def live() -> Json:
        return _OK

    @app.get("/version")
    async def release() -> Json:
        return {"version": app.version}

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(await exposition(model.metrics for model in models), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def all_models() -> Json:
        return {"object": "list", "data": [await one_model(name) for name in models.by_name]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        models.check_open()
        if not name:
            return await all_models()
        model = models.by_name[name := models.known_name(name)]
        served = model.served
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "xpu-llm",
            "parent": None if name in served.names else served.names[0],  # of an adapter
            "status": {"value": model.state},  # as llama.cpp has it
            "max_model_len": served.context,
            "weight_bytes_per_token": served.weight_bytes_per_token,
            "kv_bytes_per_token": served.kv_bytes_per_token,
            "device": served.gpu.name if served.gpu else "cpu",
            "device_bytes_per_second": served.gpu and served.gpu.bytes_per_second,
        }


def _description(app: FastAPI, gate: Gate) -> Json:
    """OpenAPI: FastAPI's routes, and the gate's. It is made once."""
    routes = {
        path: route for path, route in gate.routes.items() if any(m.can(route.task) for m in gate.models)
    }
    if (described := app.openapi())["paths"].keys().isdisjoint(routes):
        kinds = [route.kind for route in routes.values()]
        references, schemas = models_json_schema(
            [(kind, "validation") for kind in kinds], ref_template="#/components/schemas/{model}"
        )
        described.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        for path, kind in zip(routes, kinds, strict=True):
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
