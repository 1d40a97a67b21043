"""The routes under /api."""

from fastapi import FastAPI, Request
from starlette.datastructures import Headers

from xpu_llm.checkpoint.float_tensors import Floats
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pooling.model import what_it_does
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.json_writing import Batches
from xpu_llm.serving.models import Model, Task
from xpu_llm.serving.ollama import translation
from xpu_llm.serving.ollama.descriptions import Description
from xpu_llm.serving.ollama.protocol import (
    EmbedRequest,
    GenerateRequest,
    NamingRequest,
    OlderEmbedRequest,
    OllamaChatRequest,
)
from xpu_llm.serving.ollama.rendering import Lines, OllamaRenderer
from xpu_llm.serving.ollama.replies import EmptyReply, TimedReply
from xpu_llm.serving.ollama.stopwatch import Stopwatch
from xpu_llm.serving.pooling.routes import embedded
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import GeneratedReply, JsonReply, Reply

# Clients turn features on by Ollama's version. This one added logprobs, the newest field that is served.
_OLLAMA_VERSION = "0.12.11"
# Every model can do this. The real task is checked later, since clients unload any model with /api/generate.
_ANY_MODEL: Task = "tokenize"
_CHANGING_ROUTES = "pull", "push", "create", "copy", "delete", "blobs/{digest}"


def add_routes(app: FastAPI, gate: Gate) -> None:
    gate.post("/api/chat", OllamaChatRequest, _ANY_MODEL)(_generate)
    gate.post("/api/generate", GenerateRequest, _ANY_MODEL)(_generate)
    gate.post("/api/embed", EmbedRequest, _ANY_MODEL)(_embed)
    gate.post("/api/embeddings", OlderEmbedRequest, _ANY_MODEL)(_embed)
    _add_information(app, gate)
    for route in _CHANGING_ROUTES:
        app.add_api_route(f"/api/{route}", _refuse, methods=["POST", "DELETE"], include_in_schema=False)


def _add_information(app: FastAPI, gate: Gate) -> None:
    models = gate.models
    descriptions = {model: Description(model) for model in models}

    @app.get("/api/version")
    @app.head("/api/version", include_in_schema=False)
    async def ollama_version() -> Json:
        return {"version": _OLLAMA_VERSION}

    @app.get("/api/tags")
    @app.head("/api/tags", include_in_schema=False)
    async def tags() -> Json:
        return {"models": [descriptions[model].listed(name) for name, model in models.by_name.items()]}

    @app.get("/api/ps")
    async def running() -> Json:
        return {"models": [descriptions[model].running() for model in models if model.state == "loaded"]}

    @gate.post("/api/show", NamingRequest, _ANY_MODEL)
    def show(model: Model, request: NamingRequest, headers: Headers) -> Reply:
        assert request.model is not None
        return JsonReply(descriptions[model].shown(request.model))


def _generate(model: Model, request: OllamaChatRequest | GenerateRequest, headers: Headers) -> Reply:
    lines = Lines(request.given_name, is_chat=isinstance(request, OllamaChatRequest))
    if request.is_empty:
        done = lines.line(done_reason="unload" if request.keep_alive == 0 else "load")
        return EmptyReply(done, model, request.keep_alive)
    _check_task(model, "generate")
    if isinstance(request, OllamaChatRequest):
        generation = translation.chat(model.served, request)
    else:
        generation = translation.generate(model.served, request)
    renderer = OllamaRenderer(generation, lines, model.served.tokenizer, stopwatch := Stopwatch())
    return TimedReply(GeneratedReply(renderer, request.stream), model, request.keep_alive, stopwatch)


def _embed(model: Model, request: EmbedRequest | OlderEmbedRequest, headers: Headers) -> Reply:
    name, is_older, stopwatch = request.given_name, isinstance(request, OlderEmbedRequest), Stopwatch()
    if request.is_empty:
        nothing: Json = {"embedding": []} if is_older else {"model": name, "embeddings": []}
        return EmptyReply(nothing, model, request.keep_alive)
    _check_task(model, "embed")

    def render(vectors: Floats, tokens: int) -> Json:
        if is_older:
            return {"embedding": vectors[0].tolist()}
        rows = Batches([vector.tolist()] for vector in vectors)
        return {"model": name, "embeddings": rows, **stopwatch.totals(), "prompt_eval_count": tokens}

    reply = embedded(model, translation.embedding_request(request), render)
    return TimedReply(reply, model, request.keep_alive, stopwatch)


def _check_task(model: Model, task: Task) -> None:
    if not model.can(task):
        spec = model.pooling.spec if model.pooling else None
        raise ApiError(what_it_does(spec, "/api/chat", "/api/embed", "/v1/rerank", "--runner pooling"))


async def _refuse(request: Request) -> None:
    raise ApiError(
        "This server does not download, upload, create, copy or delete models. /api/tags lists those that it "
        "has. To change them, start it again with another --model, or other models in its --config file.",
        status=403,
    )
