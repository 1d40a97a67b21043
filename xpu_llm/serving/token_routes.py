"""/tokenize and /detokenize, as vLLM has them."""

from fastapi import FastAPI
from pydantic import model_validator
from starlette.responses import Response

from xpu_llm.serving.body import Body, Count
from xpu_llm.serving.conversation import ChatMessage, Conversation
from xpu_llm.serving.errors import json_response
from xpu_llm.serving.gate import Gate


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = []
    add_special_tokens: bool | None = None  # by default only to a prompt, since a template writes its own
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_text(self) -> "TokenizeRequest":
        if (self.prompt is not None) == bool(self.messages):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[Count]


def add_routes(app: FastAPI, gate: Gate) -> None:
    model, tokenizer = gate.model, gate.model.tokenizer

    @app.post("/tokenize")
    async def tokenize(request: TokenizeRequest) -> Response:
        def work() -> Response:
            text = model.style.template.text(request) if request.prompt is None else request.prompt
            adds = (
                request.prompt is not None
                if request.add_special_tokens is None
                else request.add_special_tokens
            )
            tokens = tokenizer.encode_any_length(text, adds)
            pieces = list(map(tokenizer.backend.id_to_token, tokens)) if request.return_token_strs else None
            return json_response(
                {"count": len(tokens), "max_model_len": model.context, "tokens": tokens, "token_strs": pieces}
            )

        return await gate.prepared(request.model, work)

    @app.post("/detokenize")
    async def detokenize(request: DetokenizeRequest) -> Response:
        def work() -> Response:
            model.check_tokens(request.tokens, "tokens")
            # The batch call releases the GIL.
            (text,) = tokenizer.backend.decode_batch([request.tokens], skip_special_tokens=False)
            return json_response({"prompt": text})

        return await gate.prepared(request.model, work)
