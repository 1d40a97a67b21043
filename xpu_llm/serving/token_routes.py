"""/tokenize and /detokenize, as vLLM has them."""

import sys
from collections import Counter
from typing import Any

from pydantic import model_validator
from starlette.datastructures import Headers

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.protocol.body import Count, Items, ModelRequest
from xpu_llm.frontend.protocol.conversation import Conversation
from xpu_llm.frontend.protocol.messages import ChatMessage
from xpu_llm.memory.reserves import max_body_bytes
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.json_writing import Batches, in_batches
from xpu_llm.serving.models import Model
from xpu_llm.serving.reply import JsonReply, Reply


class TokenizeRequest(Conversation, ModelRequest):
    prompt: str | None = None
    messages: Items[ChatMessage] = []
    return_token_strs: bool = False

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("chat_template"):
            raise ValueError("this server does not support chat_template")
        return super().respelled({"add_special_tokens": "prompt" in values} | values)

    @model_validator(mode="after")
    def _has_one_text(self) -> "TokenizeRequest":
        if (self.prompt is not None) == bool(self.messages):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeRequest(ModelRequest):
    tokens: Items[Count]


def add_routes(gate: Gate) -> None:
    @gate.post("/tokenize", TokenizeRequest, "tokenize")
    def tokenize(model: Model, request: TokenizeRequest, headers: Headers) -> Reply:
        served, tokenizer = model.served, model.served.tokenizer
        if request.prompt is None:
            tokens = served.chat_tokens(request)
        else:
            tokens = tokenizer.encode_any_length(request.prompt, request.add_special_tokens)
        pieces = Batches(list(map(tokenizer.backend.id_to_token, batch)) for batch in in_batches(tokens))
        reply = {
            "count": len(tokens),
            "max_model_len": served.context,
            "tokens": Batches(in_batches(tokens)),
            "token_strs": pieces if request.return_token_strs else None,
        }
        return JsonReply(reply, sys.getsizeof(tokens))

    @gate.post("/detokenize", DetokenizeRequest, "tokenize")
    def detokenize(model: Model, request: DetokenizeRequest, headers: Headers) -> Reply:
        served, tokenizer = model.served, model.served.tokenizer
        served.check_tokens(request.tokens, "tokens")
        size = sum(count * len(tokenizer.token_bytes(id)) for id, count in Counter(request.tokens).items())
        if size > (most := max_body_bytes(served.engine.requests.limits)):
            raise ApiError(f"The tokens make {size} bytes of text, and the limit is {most}.", param="tokens")
        # The batch call releases the GIL.
        (text,) = tokenizer.backend.decode_batch([request.tokens], skip_special_tokens=False)
        return JsonReply({"prompt": text}, sys.getsizeof(text) + size)
