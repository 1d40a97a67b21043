"""From a conversation to its prompt. Templates differ in what they take, which trial renderings find out."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from hashlib import sha256
from typing import Any

from xpu_llm.serving.conversation import Conversation
from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.parsing.tool_format import ToolFormat
from xpu_llm.serving.parsing.tools import Tool
from xpu_llm.serving.tokenizer import Prompt, Tokenizer

Message = dict[str, Any]

_PROBE = "probe_7f3a"
_PROBE_TOOL = Tool(
    _PROBE, "A probe.", {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
)
_QUESTION = {"role": "user", "content": "Hello"}
_SHORT_ID_CHARACTERS = 9  # Mistral's templates take no other length


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, tool_format: ToolFormat) -> None:
        """`tool_format` describes the tools where the template has no place for them."""
        self._tokenizer = tokenizer
        self._tool_format = tool_format

    def prompt(self, conversation: Conversation, context: int) -> Prompt:
        # The template writes the special tokens itself.
        return self._tokenizer.encode(self.text(conversation), False, context)

    def text(self, conversation: Conversation) -> str:
        messages = [message.for_template() for message in conversation.messages]
        tools, variables = conversation.offered_tools, self._variables(conversation)
        if tools or any("tool_calls" in message for message in messages):
            if self._takes_tools:
                messages = [_with_calls_as(message, *self._call_style) for message in messages]
                variables["tools"] = [_definition(tool) for tool in tools] or None
            else:
                messages = self._in_plain_turns(messages, tools)
        continues = conversation.continue_final_message
        return self._tokenizer.render_chat(
            messages,
            add_generation_prompt=conversation.add_generation_prompt and not continues,
            continue_final_message=continues,
            **variables,
        )

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        given = conversation.chat_template_kwargs
        # Among these is `chat_template`, with which a client would run a program of its own here.
        reserved = {*inspect.signature(self._tokenizer.pretrained.apply_chat_template).parameters, "messages"}
        if taken := sorted(given.keys() & reserved - {"documents"}):
            raise ApiError(f"chat_template_kwargs may not set {taken[0]}.", param="chat_template_kwargs")
        if (effort := conversation.reasoning_effort) is None:
            return dict(given)
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | given

    def _in_plain_turns(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        turns: list[Message] = []
        after_result = False
        for message in messages:
            role, text = message["role"], message["content"]
            if calls := [call["function"] for call in message.get("tool_calls", ())]:
                written = [(call["name"], _as_object(call["arguments"])) for call in calls]
                text = _joined(text, self._tool_format.written_calls(written))
            if is_result := role in ("tool", "function"):
                role, text = "user", self._tool_format.written_result(text)
            if role == "user" and after_result:  # some templates insist that the roles alternate
                text = _joined(turns.pop()["content"], text)
            turns.append(
                {key: message[key] for key in message.keys() - {"tool_calls"}}
                | {"role": role, "content": text}
            )
            after_result = is_result
        if tools:
            instructions, first = self._tool_format.instructions(tools), turns[0]
            if first["role"] == "system":
                first["content"] = _joined(first["content"], instructions, between="\n\n")
            elif self._takes_system:
                turns.insert(0, {"role": "system", "content": instructions})
            else:
                first["content"] = _joined(instructions, first["content"], between="\n\n")
        return turns

    @cached_property
    def _takes_tools(self) -> bool:
        return _PROBE in self._try([_QUESTION], tools=[_definition(_PROBE_TOOL)])

    @cached_property
    def _takes_system(self) -> bool:
        return _PROBE in self._try([{"role": "system", "content": _PROBE}, _QUESTION])

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Whether it wants arguments as JSON text, and whether it wants short ids."""
        call = {"id": _PROBE * 3, "function": {"name": _PROBE, "arguments": {"key": "probe_value"}}}
        history: list[Message] = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Done", "tool_call_id": call["id"], "name": _PROBE},
        ]
        for style in ((False, False), (False, True), (True, False), (True, True)):
            text = self._try(
                [_with_calls_as(turn, *style) for turn in history], tools=[_definition(_PROBE_TOOL)]
            )
            if "probe_value" in text and "{'key': 'probe_value'}" not in text:
                return style
        return False, False

    def _try(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._tokenizer.render_chat(messages, add_generation_prompt=True, **variables)
        except ApiError:
            return ""


def _definition(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": asdict(tool) | {"parameters": parameters}}


def _with_calls_as(message: Message, as_text: bool, short_ids: bool) -> Message:
    def spelled(id: object) -> object:
        return sha256(ascii(id).encode()).hexdigest()[:_SHORT_ID_CHARACTERS] if short_ids else id

    def converted(call: dict[str, Any]) -> dict[str, Any]:
        arguments = _as_object(call["function"]["arguments"])
        written = json.dumps(arguments, ensure_ascii=False) if as_text else arguments
        return {
            "id": spelled(call["id"]),
            "type": "function",
            "function": call["function"] | {"arguments": written},
        }

    if "tool_call_id" in message:
        message = message | {"tool_call_id": spelled(message["tool_call_id"])}
    if "tool_calls" in message:
        message = message | {"tool_calls": [converted(call) for call in message["tool_calls"]]}
    return message


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """A call that was cut off comes back in every later turn, so it must not be refused."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        value = arguments
    return value if isinstance(value, dict) else {"arguments": arguments}


def _joined(*texts: str, between: str = "\n") -> str:
    return between.join(filter(None, texts))
