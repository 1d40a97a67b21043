"""From a Messages request to a chat request."""

import json
from typing import Any

from xpu_llm.serving.anthropic.protocol import (
    MessagesRequest,
    ResultPart,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.protocol import ChatRequest
from xpu_llm.serving.transcript import LEFT_OUT, Transcript

Json = dict[str, Any]

# Claude Code begins its system text with such a block. It differs each time, so no prefix could be reused.
_BILLING_NOTE = "x-anthropic-billing-header:"


def chat_request(request: MessagesRequest) -> ChatRequest:
    messages = _messages(request)
    is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    thinks = {"enable_thinking": request.thinking.type != "disabled"}
    fields = {
        "messages": messages,
        "max_tokens": request.max_tokens,
        "stop": request.stop_sequences,
        "continue_final_message": is_prefilled,
        "chat_template_kwargs": thinks | (request.chat_template_kwargs or {}),
    }
    if format := request.output_config.format or request.output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": format.json_schema}}
    return ChatRequest.model_validate(request.chat_fields() | _tool_fields(request) | fields)


def _messages(request: MessagesRequest) -> list[Json]:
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
                    text = "\n".join(map(_result_text, block.content))
                    transcript.result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
    messages = transcript.messages()
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and not last["content"] and "tool_calls" not in last:
        messages.pop()  # there is nothing to continue
    if not messages:
        raise ApiError("messages: there is no content.", param="messages")
    return messages


def _result_text(part: ResultPart) -> str:
    if part.tool_name is not None:
        return f"The tool {part.tool_name} is available."
    return LEFT_OUT if part.text is None else part.text


def _tool_fields(request: MessagesRequest) -> Json:
    choice = request.tool_choice
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
        for tool in request.tools
        if tool.type == "custom"
    ]
    if not functions:
        if choice.type in ("any", "tool"):
            message = "tool_choice demands a call, but there is no tool with an input_schema."
            raise ApiError(message, param="tool_choice")
        return {}
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
