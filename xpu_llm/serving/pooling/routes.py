"""/v1/embeddings, /v1/score and /v1/rerank."""

import time
from collections.abc import Sequence

from starlette.datastructures import Headers

from xpu_llm.base.sizes import format_bytes
from xpu_llm.checkpoint.float_tensors import Floats
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pooling.model import PoolingModel
from xpu_llm.frontend.pooling.protocol import EmbeddingRequest, RerankRequest, ScoreRequest
from xpu_llm.memory.pooling import MOST_INPUTS
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.models import Model
from xpu_llm.serving.pooling import rendering
from xpu_llm.serving.pooling.reply import PooledReply, Render
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import Reply


def add_routes(gate: Gate) -> None:
    gate.post("/v1/embeddings", EmbeddingRequest, "embed")(_embeddings)
    for path in ("/v1/score", "/score"):
        gate.post(path, ScoreRequest, "score")(_score)
    for path in ("/v1/rerank", "/rerank", "/v2/rerank"):
        gate.post(path, RerankRequest, "score")(_score)


def embedded(model: Model, request: EmbeddingRequest, render: Render) -> Reply:
    assert model.pooling is not None
    held = _held_bytes(model.pooling, "input", request.input)
    return PooledReply(
        model.pooling.embedding(request), held, model.metrics.watcher(time.monotonic()), render
    )


def _embeddings(model: Model, request: EmbeddingRequest, headers: Headers) -> Reply:
    def render(vectors: Floats, tokens: int) -> Json:
        return rendering.embeddings(request, vectors, request.model or model.served.names[0], tokens)

    return embedded(model, request, render)


def _score(model: Model, request: ScoreRequest | RerankRequest, headers: Headers) -> Reply:
    pooling = model.pooling
    assert pooling is not None

    def render(results: Floats, tokens: int) -> Json:
        scores, name = pooling.scores(results, len(request.documents)), request.model or model.served.names[0]
        if isinstance(request, RerankRequest):
            return rendering.ranking(request, scores, name, tokens)
        return rendering.scores(scores, name, tokens)

    queries = [request.query] if isinstance(request, RerankRequest) else request.queries
    held = _held_bytes(pooling, "documents", request.documents, queries, request.instruction)
    return PooledReply(
        pooling.scoring(request, queries), held, model.metrics.watcher(time.monotonic()), render
    )


def _held_bytes(
    model: PoolingModel,
    param: str,
    given: Sequence[str | list[int]],
    queries: Sequence[str] = (),
    instruction: str | None = None,
) -> int:
    """Raises ApiError for a batch that is too large."""
    if len(given) > MOST_INPUTS:
        message = (
            f"{param} has {len(given)} entries, and may have {MOST_INPUTS}. Send them in several requests."
        )
        raise ApiError(message, param=param)
    if (held := model.held_bytes(given, queries, instruction)) > model.batches_bytes:
        raise ApiError(
            f"These {len(given)} inputs may take {format_bytes(held)} with their results, and this server "
            f"holds {format_bytes(model.batches_bytes)} of them. Send them in several requests.",
            param=param,
            code="reply_too_large",
        )
    return held
