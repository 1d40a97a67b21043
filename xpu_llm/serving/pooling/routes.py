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
from xpu_llm.serving.metrics import Metrics
from xpu_llm.serving.pooling import rendering
from xpu_llm.serving.pooling.reply import PooledReply
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.reply import Reply

EMBEDDING_PATH = "/v1/embeddings"
SCORE_PATHS = ("/v1/score", "/score")
RERANK_PATHS = ("/v1/rerank", "/rerank", "/v2/rerank")
PATHS = (EMBEDDING_PATH, *SCORE_PATHS, *RERANK_PATHS)


def add_routes(gate: Gate, model: PoolingModel, metrics: Metrics) -> None:
    own_name = model.served.names[0]

    def embeddings(request: EmbeddingRequest, headers: Headers) -> Reply:
        def render(vectors: Floats, tokens: int) -> Json:
            return rendering.embeddings(request, vectors, request.model or own_name, tokens)

        held = _held_bytes(model, "input", request.input)
        return PooledReply(model.embedding(request), held, metrics.watcher(time.monotonic()), render)

    def score(request: ScoreRequest | RerankRequest, headers: Headers) -> Reply:
        def render(results: Floats, tokens: int) -> Json:
            scores, name = model.scores(results, len(request.documents)), request.model or own_name
            if isinstance(request, RerankRequest):
                return rendering.ranking(request, scores, name, tokens)
            return rendering.scores(scores, name, tokens)

        queries = [request.query] if isinstance(request, RerankRequest) else request.queries
        held = _held_bytes(model, "documents", request.documents, queries, request.instruction)
        return PooledReply(model.scoring(request, queries), held, metrics.watcher(time.monotonic()), render)

    if not model.spec.is_cross_encoder:
        gate.post(EMBEDDING_PATH, EmbeddingRequest)(embeddings)
    for path in SCORE_PATHS:
        gate.post(path, ScoreRequest)(score)
    for path in RERANK_PATHS:
        gate.post(path, RerankRequest)(score)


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
