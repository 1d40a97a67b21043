"""The replies' JSON. Lists are made as they are sent, since floats as text take five times the memory."""

import base64
import time
import uuid

import numpy as np

from xpu_llm.checkpoint.float_tensors import Floats
from xpu_llm.frontend.pooling.protocol import EmbeddingRequest, RerankRequest
from xpu_llm.serving.json_writing import Batches
from xpu_llm.serving.renderer import Json

_BYTE_ORDERS = {"native": "=", "little": "<", "big": ">"}
_FLOAT_CODES = {"float32": "f4", "float16": "f2"}


def embeddings(request: EmbeddingRequest, vectors: Floats, name: str, tokens: int) -> Json:
    dtype = np.dtype(_BYTE_ORDERS[request.endianness] + _FLOAT_CODES[request.embed_dtype])

    def item(index: int) -> Json:
        if request.encoding_format == "base64":
            written = base64.b64encode(vectors[index].astype(dtype).tobytes()).decode()
        else:
            written = vectors[index].tolist()
        return {"index": index, "object": "embedding", "embedding": written}

    return _listing("embd", name, Batches([item(index)] for index in range(len(vectors))), tokens)


def scores(values: list[float], name: str, tokens: int) -> Json:
    items = ([{"index": index, "object": "score", "score": score}] for index, score in enumerate(values))
    return _listing("score", name, Batches(items), tokens)


def ranking(request: RerankRequest, values: list[float], name: str, tokens: int) -> Json:
    def item(index: int) -> Json:
        document = {"document": {"text": request.documents[index]}} if request.return_documents else {}
        return {"index": index, **document, "relevance_score": values[index]}

    best = sorted(range(len(values)), key=values.__getitem__, reverse=True)[: request.top_n or None]
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "results": Batches([item(index)] for index in best),
    }


def _listing(kind: str, name: str, data: Batches, tokens: int) -> Json:
    return {
        "id": f"{kind}-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": name,
        "data": data,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
    }
