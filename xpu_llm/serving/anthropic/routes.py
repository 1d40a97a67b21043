"""The routes of the Messages API."""

from fastapi import FastAPI
from starlette.responses import Response

from xpu_llm.serving.anthropic.protocol import MessagesRequest
from xpu_llm.serving.anthropic.rendering import PATH, MessagesRenderer
from xpu_llm.serving.anthropic.translation import chat_request
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.reply import Reply


def add_routes(app: FastAPI, gate: Gate) -> None:
    @app.post(PATH)
    async def messages(request: MessagesRequest) -> Response:
        generation = await gate.chat(chat_request(request), cut_to_fit=True)
        name = request.model or gate.model.names[0]
        return Reply(MessagesRenderer(generation, name, request.max_tokens), request.stream)

    @app.post(f"{PATH}/count_tokens")
    async def count_tokens(request: MessagesRequest) -> dict[str, int]:
        def count() -> int:
            text = gate.model.style.template.text(chat_request(request))
            return len(gate.model.tokenizer.encode_any_length(text, add_special_tokens=False))

        return {"input_tokens": await gate.prepared(request.model, count)}
