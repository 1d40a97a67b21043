"""From a Messages request to a chat request."""

import json
from collections.abc import Container
from typing import Any

from xpu_llm.frontend.chat.history import joined
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.protocol.media import TEXT_ONLY, Media
from xpu_llm.frontend.protocol.requests import ChatRequest
from xpu_llm.serving.anthropic.blocks import text_of, text_or_note
from xpu_llm.serving.anthropic.protocol import (
    MessagesRequest,
    Part,
    TextBlock,
    ThinkingBlock,
    ToolDefinition,
    ToolResultBlock,
    ToolUseBlock,
)
from xpu_llm.serving.transcript import Transcript, as_text

Json = dict[str, Any]

# Claude Code begins its system text with such a block. It differs each time, so no prefix could be reused.
_BILLING_NOTE = "x-anthropic-billing-header:"
_SWITCHES = frozenset(("enable_thinking", "think", "reasoning", "reasoning_effort"))  # chat's


def chat_request(
    request: MessagesRequest, default_variables: Container[str] = (), media: Media = TEXT_ONLY
) -> ChatRequest:
    """Thinking is off unless the request, or else the server's default variables, say otherwise."""
    messages, thinking = _messages(request, media), request.thinking
    is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    is_set = "enable_thinking" in default_variables or not _SWITCHES.isdisjoint(request.model_extra or ())
    fields = {
        "messages": messages,
        "max_tokens": request.max_tokens,
        "stop": request.stop_sequences or None,
        "continue_final_message": is_prefilled,
        "thinking": thinking.model_dump() if thinking else None if is_set else {"type": "disabled"},
        "reasoning_effort": request.output_config.effort,
    }
    if format := request.output_config.format or request.output_format:
        fields["response_format"] = {"type": "json_schema", "schema": format.json_schema}
    return request.as_chat(_tool_fields(request) | fields)


def _messages(request: MessagesRequest, media: Media) -> list[Json]:
    transcript = Transcript()
    for text in (block.text for block in request.system):
        if not text.startswith(_BILLING_NOTE):
            transcript.say("system", text)
    for message in request.messages:
        # Results must follow their calls directly.
        for block in sorted(message.content, key=lambda block: block.type != "tool_result"):
            match block:
                case TextBlock():
                    transcript.say(message.role, block.text)
                case ThinkingBlock():
                    transcript.think(block.thinking)
                case ToolUseBlock():
                    transcript.call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                case ToolResultBlock():
                    text = "\n".join(text_or_note(part.model_dump(), media) for part in block.content)
                    transcript.result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
                case Part() if text := _text(block, media):
                    transcript.say(message.role, text)
    messages = transcript.messages()
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and not last["content"] and "tool_calls" not in last:
        messages.pop()  # there is nothing to continue
    if not messages:
        raise ApiError("messages: there is no content.", param="messages")
    return messages


def _text(block: Part, media: Media) -> str:
    if (text := text_of(block.model_dump(), media)) is None:
        message = f"messages: {media.refusal}, and a block is of the type {block.type!r}."
        raise ApiError(message, param="messages")
    return text


def _function(tool: ToolDefinition) -> Json:
    examples = f"Examples of its input: {as_text(tool.input_examples)}" if tool.input_examples else ""
    description = joined(tool.description or "", examples)
    return {
        "name": tool.name,
        "description": description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }


def _tool_fields(request: MessagesRequest) -> Json:
    choice = request.tool_choice
    functions = [_function(tool) for tool in request.tools if tool.type == "custom"]
    if not functions:
        if choice.type in ("any", "tool"):
            message = "tool_choice demands a call, but there is no tool with an input_schema."
            raise ApiError(message, param="tool_choice")
        return {}
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
    }
