"""The routes of the Messages API."""

from starlette.datastructures import Headers

from xpu_llm.serving.anthropic.protocol import MessagesRequest
from xpu_llm.serving.anthropic.rendering import PATH, MessagesRenderer
from xpu_llm.serving.anthropic.translation import chat_request
from xpu_llm.serving.gate import Gate
from xpu_llm.serving.reply import GeneratedReply, JsonReply, Reply


def add_routes(gate: Gate) -> None:
    model, template = gate.model, gate.model.style.template

    @gate.post(PATH, MessagesRequest)
    def messages(request: MessagesRequest, headers: Headers) -> Reply:
        generation = model.chat(chat_request(request, template.default_variables, model.media))
        name = request.model or model.names[0]
        return GeneratedReply(MessagesRenderer(generation, name, request.max_tokens), request.stream)

    @gate.post(f"{PATH}/count_tokens", MessagesRequest)
    def count_tokens(request: MessagesRequest, headers: Headers) -> Reply:
        tokens = model.chat_tokens(chat_request(request, template.default_variables, model.media))
        return JsonReply({"input_tokens": len(tokens)})
