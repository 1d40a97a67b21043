"""From a conversation to its prompt, in a shape that the template takes without losing any of its text."""

import inspect
import json
import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from xpu_llm.frontend.chat import history as reshapes
from xpu_llm.frontend.chat.history import THINKING_KEYS, History, Message, Reshape, joined, without
from xpu_llm.frontend.chat.template_habits import PROBE_KEY, PROBE_TOOL, TemplateHabits
from xpu_llm.frontend.control_tokens import ChatText, Mask
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pacing import bounded_template
from xpu_llm.frontend.parsing.reasoning import ReasoningFormat
from xpu_llm.frontend.parsing.tool_format import ToolFormat
from xpu_llm.frontend.parsing.tools import Tool
from xpu_llm.frontend.protocol.conversation import Conversation
from xpu_llm.frontend.tokenizer import Tokenizer

_VERBOSITY = {"low": "Keep your answer brief.", "high": "Answer thoroughly and in detail."}
_TAG = re.compile(r"probe[0-9]+[a-z][0-9]*z")
_SECONDS, _SECONDS_PER_MESSAGE, _MOST_SECONDS = 1, 0.01, 8
_BYTES_PER_CHARACTER = 16  # a template holds a few copies of the text


def reserved_variables(tokenizer: Tokenizer, names: Collection[str]) -> list[str]:
    """Among them is `chat_template`, with which a client would run a program of its own here."""
    reserved = {*inspect.signature(tokenizer.pretrained.apply_chat_template).parameters, "messages"}
    return sorted((reserved - {"documents"}).intersection(names))


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        habits: TemplateHabits,
        tool_format: ToolFormat,
        describes_tools: bool,
        thinking: ReasoningFormat,
        default_variables: dict[str, Any],
    ) -> None:
        """With `describes_tools` they are put in `tool_format`'s words, and not in the template's."""
        self.default_variables = default_variables
        self._tokenizer, self._habits, self._thinking = tokenizer, habits, thinking
        self._tool_format, self._describes_tools = tool_format, describes_tools
        self._calls_as_text: Reshape = partial(reshapes.calls_as_text, tool_format=tool_format)
        # In the order in which they apply, each with how late it is tried.
        self._reshapes: dict[Reshape, int] = {
            reshapes.no_empty_replies: 4,
            reshapes.one_system_message: 0,
            self._calls_as_text: 9,
            reshapes.named_results: 1,
            reshapes.one_call_a_turn: 2,
            reshapes.text_before_calls: 3,
            reshapes.no_system_message: 8,
            reshapes.user_first: 6,
            reshapes.alternating: 7,
            reshapes.thinking_in_every_reply: 5,
            reshapes.one_turn: 10,
        }

    def text(self, conversation: Conversation) -> ChatText:
        history = [_with_parsed_arguments(message.for_template()) for message in conversation.messages]
        tools, given = conversation.offered_tools, self._given_variables(conversation)
        sent = history, [tool.definition for tool in tools], given
        mask = Mask(self._tokenizer.control_tokens.signs, sent, self._habits.source)
        history = [self._masked(message, mask) for message in reshapes.results_in_order(history)]
        tools = [Tool(*mask.over([tool.name, tool.description, tool.parameters])) for tool in tools]
        variables = self.default_variables | {name: mask.over(value) for name, value in given.items()}
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = self._habits.effort(variables["reasoning_effort"])
        if "documents" in variables and "documents" not in self._habits.source:
            history = _instructed(
                history, f"Documents:\n{json.dumps(variables['documents'], ensure_ascii=False)}"
            )
        history = _instructed(history, _VERBOSITY.get(conversation.verbosity, ""))
        variables["continue_final_message"] = continues = conversation.continue_final_message
        variables["add_generation_prompt"] = conversation.add_generation_prompt and not continues
        seconds = min(_SECONDS + _SECONDS_PER_MESSAGE * (len(history) + len(tools)), _MOST_SECONDS)
        with bounded_template(seconds, _BYTES_PER_CHARACTER * mask.characters):
            return mask.lifted(self._rendered(history, tools, variables))

    def _given_variables(self, conversation: Conversation) -> dict[str, Any]:
        given = conversation.chat_template_kwargs
        if taken := reserved_variables(self._tokenizer, given):
            raise ApiError(f"chat_template_kwargs may not set {taken[0]}.", param="chat_template_kwargs")
        if (effort := conversation.reasoning_effort) is not None:
            given = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | given
        return {"documents": conversation.documents} | given if conversation.documents else given

    def _masked(self, message: Message, mask: Mask) -> Message:
        message = {key: mask.over(value) for key, value in message.items()}
        start, end, text = self._thinking.start, self._thinking.end, message["content"]
        if message["role"] == "assistant" and text.lstrip().startswith(mask.over(start)):
            # The model's own thinking, as a client that does not part it from the answer sends it back.
            text = text.replace(mask.over(start), start, 1).replace(mask.over(end), end, 1)
        if (thought := message.get("reasoning_content")) and not self._habits.shows_thinking:
            message, text = without(message, *THINKING_KEYS), f"{start}{thought}{end}{text}"
        return message | {"content": text}

    def _rendered(self, history: History, tools: Sequence[Tool], variables: dict[str, Any]) -> str:
        """A template may also fail at a tool's schema or at a call's arguments. Then we write those."""
        has_calls = any("tool_calls" in message or message["role"] == "tool" for message in history)
        if not (self._describes_tools and (tools or has_calls)):
            try:
                return self._reshaped_and_rendered(history, tools, variables, [])
            except ApiError:
                if not (tools or has_calls):
                    raise
        instructed = _instructed(history, self._tool_format.instructions(tools) if tools else "")
        return self._reshaped_and_rendered(instructed, [], variables, [self._calls_as_text])

    def _reshaped_and_rendered(
        self, history: History, tools: Sequence[Tool], variables: dict[str, Any], always: list[Reshape]
    ) -> str:
        """With as few reshapes as will do. They are tried on an outline, where a lost text shows."""
        outline, probe = _outline(history), [PROBE_TOOL] * bool(tools)
        tags = set(_TAG.findall(repr(outline))) if self._habits.keeps_history else set()

        def fault(chosen: list[Reshape]) -> str | None:
            try:
                text = self._render(outline, probe, variables, chosen)
            except ApiError as error:
                return str(error)
            is_whole = tags <= set(_TAG.findall(text)) and (not probe or PROBE_KEY in text)
            return None if is_whole else "The chat template leaves out some of the messages."

        needed: list[Reshape] = []
        if first_fault := fault(always):
            for reshape in sorted(self._reshapes, key=self._reshapes.__getitem__):
                if not fault(always + (needed := [*needed, reshape])):
                    break
            else:
                raise ApiError(first_fault, param="messages")
        for spare in reversed(needed[:-1]):
            fewer = [reshape for reshape in needed if reshape is not spare]
            needed = needed if fault(always + fewer) else fewer
        return self._render(history, tools, variables, always + needed)

    def _render(
        self, history: History, tools: Sequence[Tool], variables: dict[str, Any], chosen: list[Reshape]
    ) -> str:
        for reshape in self._reshapes:
            history = reshape(history) if reshape in chosen else history
        return self._habits.render(history, tools, variables)


def _outline(history: History) -> History:
    """The same turns, with a short tag for each text."""
    turns: History = []
    for index, message in enumerate(history):
        turn: Message = {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
        turn["content"] = message["content"].strip() and f"probe{index}tz"
        turn |= {key: "Hm" for key in THINKING_KEYS if key in message}
        for place, call in enumerate(message.get("tool_calls", ())):
            function = {"name": PROBE_TOOL.name, "arguments": {"key": f"probe{index}c{place}z"}}
            turn.setdefault("tool_calls", []).append(call | {"function": function})
        turns.append(turn)
    return turns


def _instructed(history: History, text: str) -> History:
    if not text:
        return history
    if (first := history[0])["role"] == "system":
        return [first | {"content": joined(first["content"], text)}, *history[1:]]
    return [{"role": "system", "content": text}, *history]


def _with_parsed_arguments(message: Message) -> Message:
    """A call that was cut off comes back in every later turn, so it must not be refused."""
    for function in (call["function"] for call in message.get("tool_calls", ())):
        given = function["arguments"]
        try:
            value = json.loads(given or "{}") if isinstance(given, str) else given
        except (ValueError, RecursionError):
            value = given
        function["arguments"] = value if isinstance(value, dict) else {"arguments": given}
    return message
