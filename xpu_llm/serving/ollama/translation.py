"""From Ollama's requests to those of the OpenAI routes."""

from collections.abc import Sequence

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation
from xpu_llm.frontend.pooling.protocol import EmbeddingRequest
from xpu_llm.frontend.protocol.media import Media, data_url
from xpu_llm.frontend.protocol.requests import ChatRequest, CompletionRequest
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.serving.decoding import validated
from xpu_llm.serving.ollama.protocol import (
    EmbedRequest,
    GenerateRequest,
    GeneratingRequest,
    Message,
    OlderEmbedRequest,
    OllamaChatRequest,
)
from xpu_llm.serving.renderer import Json


def chat(served: ServedModel, request: OllamaChatRequest) -> Generation:
    return _chat(served, request, request.messages, tools=request.tools, tool_choice=request.tool_choice)


def generate(served: ServedModel, request: GenerateRequest) -> Generation:
    """A model without a template gets the bare prompt, as in Ollama."""
    if not request.raw and (served.tokenizer.templates or request.system or request.images):
        system = [Message(role="system", content=request.system)] if request.system else []
        question = Message(role="user", content=request.prompt, images=request.images)
        return _chat(served, request, [*system, question])
    fields = _shared_fields(request)
    fields.setdefault("num_predict", served.defaults.max_tokens or -1)  # and not a completion's 16
    fields |= {"prompt": request.prompt, "logprobs": request.top_logprobs if request.logprobs else None}
    return served.completion(validated(CompletionRequest, fields))


def embedding_request(request: EmbedRequest | OlderEmbedRequest) -> EmbeddingRequest:
    fields: Json
    if isinstance(request, OlderEmbedRequest):
        fields = {"input": request.prompt, "truncate": True}
    else:
        fields = request.model_dump(include={"input", "truncate", "truncate_prompt_tokens"})
        fields |= {"dimensions": request.dimensions or None, "normalize": True}
    return validated(EmbeddingRequest, fields | {"model": request.model, "cache_salt": request.cache_salt})


def _chat(
    served: ServedModel, request: GeneratingRequest, messages: Sequence[Message], **others: object
) -> Generation:
    last = messages[-1]
    is_open = last.role == "assistant" and not last.tool_calls
    if is_open and not last.content and len(messages) > 1:
        messages, is_open = messages[:-1], False  # there is nothing to continue
    fields = {
        "messages": _history(messages, served.media),
        "continue_final_message": is_open,
        "think": request.think,
        "logprobs": request.logprobs,
        "top_logprobs": request.top_logprobs if request.logprobs else 0,
    }
    return served.chat(validated(ChatRequest, _shared_fields(request) | fields | others))


def _shared_fields(request: GeneratingRequest) -> Json:
    """Only the options that were given, so that the model's own defaults stand for the rest."""
    options = request.options.model_dump(exclude_none=True)
    if options.get("num_predict", 1) <= 0:
        options["num_predict"] = -1
    return options | {"model": request.model, "format": request.format, "cache_salt": request.cache_salt}


def _history(messages: Sequence[Message], media: Media) -> list[Json]:
    """Most clients send no ids. Then a result answers the first open call of its tool, or else of any."""
    turns: list[Json] = []
    unanswered: dict[str, str] = {}  # the tools' names, by the calls' ids
    for index, message in enumerate(messages):
        turn: Json = {"role": message.role, "content": _content(message, media), "thinking": message.thinking}
        if message.tool_calls:
            turn["tool_calls"] = [
                {"id": call.id or f"call_{index}_{at}", "function": call.function.model_dump()}
                for at, call in enumerate(message.tool_calls)
            ]
            unanswered = {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
        elif message.role == "tool":
            of_its_tool = (id for id, name in unanswered.items() if name == message.tool_name)
            id = message.tool_call_id
            if id not in unanswered:
                id = next(of_its_tool, next(iter(unanswered), id or f"call_{index}"))
            called = unanswered.pop(id, "tool")
            turn |= {"tool_call_id": id, "name": message.tool_name or called}
        turns.append(turn)
    return turns


def _content(message: Message, media: Media) -> str | list[Json]:
    """Images stand before the text, as in Ollama."""
    if not message.images:
        return message.content
    if not media.sees_images and message.role != "tool":
        raise ApiError(f"images: {media.refusal}.", param="images")
    parts: list[Json] = [{"type": "image_url", "image_url": data_url(image)} for image in message.images]
    return parts + ([{"type": "text", "text": message.content}] if message.content else [])
