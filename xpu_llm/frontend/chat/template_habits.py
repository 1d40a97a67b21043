"""What a chat template takes and how its model writes, as trial renderings show."""

import json
from collections.abc import Container, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import chain, product
from typing import Any

from jinja2 import TemplateSyntaxError

from xpu_llm.base.errors import InputError
from xpu_llm.frontend.chat.history import THINKING_KEYS, History, Message
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pacing import bounded_template
from xpu_llm.frontend.parsing.parts import Arguments, Call, Reasoning, merged
from xpu_llm.frontend.parsing.registry import REASONING_FORMATS, TOOL_FORMATS
from xpu_llm.frontend.parsing.reply_parser import ReplyParser
from xpu_llm.frontend.parsing.tools import Tool
from xpu_llm.frontend.protocol.media import NUMBERED
from xpu_llm.frontend.tokenizer import Tokenizer

PROBE_KEY, _VALUE = "probe_key_7f3a", "probe_value"
PROBE_TOOL = Tool(
    "probe_7f3a",
    "A probe.",
    {
        "type": "object",
        "properties": {PROBE_KEY: {"type": "string", "description": "A key."}},
        "required": [],
    },
)
_QUESTION = {"role": "user", "content": "Whither"}
_ANSWER = {"role": "assistant", "content": "Zounds"}
_CALL = {"id": PROBE_TOOL.name * 3, "function": {"name": PROBE_TOOL.name, "arguments": {PROBE_KEY: _VALUE}}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Done", "tool_call_id": _CALL["id"], "name": PROBE_TOOL.name}
_SHORT_ID_CHARACTERS = 9  # Mistral's templates take no other length
_EFFORTS = ("none", "no_think", "minimal", "low", "medium", "high", "xhigh", "max")
_TRIALS_SECONDS = 5


class TemplateHabits:
    """Raises InputError for a template that does not compile."""

    def __init__(
        self, tokenizer: Tokenizer, variables: dict[str, Any], image_placeholder: str | None
    ) -> None:
        self._tokenizer, self._variables, self._image_placeholder = tokenizer, variables, image_placeholder
        self.source = "".join(tokenizer.templates.values())
        used = (name for name, kind in REASONING_FORMATS.items() if kind.is_used_by(self.source))
        self.reasoning_parser = next(used, None)
        self.tool_parser: str | None = None  # if its model writes calls in a form that can be read
        self.takes_tools = False
        self.keeps_history = True  # some are meant to show only the last message
        self.shows_thinking = False
        self._text_as_parts = self._arguments_as_text = self._short_ids = False
        self._no_tools: list[Any] | None = None
        self._efforts: dict[str, str] = {}
        with suppress(ApiError), bounded_template(_TRIALS_SECONDS):  # one that loops fails each request too
            self._compile()
            self._find_out()

    def effort(self, level: Any) -> Any:
        """The nearest that the template knows."""
        return self._efforts.get(level, level) if isinstance(level, str) else level

    def render(self, history: History, tools: Sequence[Tool], variables: dict[str, Any]) -> str:
        """Of messages whose content is a string, and whose calls' arguments are objects.

        An image's number stands in the result where the template has put that image. Many templates take
        image parts only from a user, and some take none. Then the number passes through them as text.
        """
        definitions = [tool.definition for tool in tools] or self._no_tools

        def rendered(with_parts: Container[int]) -> str:
            messages = [self._as_wanted(message, at in with_parts) for at, message in enumerate(history)]
            return self._tokenizer.render_chat(messages, tools=definitions, **variables)

        pictured = [at for at, message in enumerate(history) if NUMBERED.search(message["content"])]
        users = [at for at in pictured if history[at]["role"] == "user"]
        for chosen in filter(None, [pictured, users] if users != pictured else [pictured]):
            marks = [mark[0] for at in chosen for mark in NUMBERED.finditer(history[at]["content"])]
            with suppress(ApiError):
                if len(texts := rendered(chosen).split(self._image_placeholder)) == len(marks) + 1:
                    return "".join(chain.from_iterable(zip(texts, [*marks, ""], strict=True)))
        return rendered(())

    def _as_wanted(self, message: Message, has_image_parts: bool) -> Message:
        def spelled(id: object) -> object:
            return sha256(ascii(id).encode()).hexdigest()[:_SHORT_ID_CHARACTERS] if self._short_ids else id

        def converted(call: dict[str, Any]) -> dict[str, Any]:
            function = call["function"]
            if self._arguments_as_text:
                function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
            return {"id": spelled(call["id"]), "type": "function", "function": function}

        if has_image_parts:
            message = message | {"content": _parts(message["content"])}
        elif self._text_as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if "tool_call_id" in message:
            message = message | {"tool_call_id": spelled(message["tool_call_id"])}
        if "tool_calls" in message:
            message = message | {"tool_calls": [converted(call) for call in message["tool_calls"]]}
        return message

    def _compile(self) -> None:
        for name, template in self._tokenizer.templates.items():
            try:
                self._tokenizer.pretrained.apply_chat_template(
                    [_QUESTION], None, None, template, tokenize=False
                )
            except TemplateSyntaxError as error:
                which = "" if name == "default" else f" {name!r}"
                raise InputError(
                    f"The chat template{which} has an error in line {error.lineno}: {error.message} "
                    "Mend it, or give another with --chat-template."
                ) from None
            except Exception:  # it may take other messages
                continue

    def _find_out(self) -> None:
        self._find_message_style()
        dialogue = self._try([_QUESTION, _ANSWER, _QUESTION])
        self.keeps_history = not dialogue or _ANSWER["content"] in dialogue
        self.takes_tools = PROBE_KEY in self._try([_QUESTION], PROBE_TOOL)
        self._find_call_style()
        self.tool_parser = self._find_tool_parser()
        thought = dict.fromkeys(THINKING_KEYS, "probe_thought")
        histories = [_QUESTION, _ANSWER | thought], [_QUESTION, _CALLING | thought, _RESULT]
        self.shows_thinking = any("probe_thought" in self._try(history) for history in histories)
        self._find_efforts()

    def _find_message_style(self) -> None:
        for self._text_as_parts, self._no_tools in product((False, True), (None, list[Any]())):
            if _QUESTION["content"] in self._try([_QUESTION]):
                return
        self._text_as_parts, self._no_tools = False, None

    def _find_call_style(self) -> None:
        for self._arguments_as_text, self._short_ids in product((False, True), repeat=2):
            text = self._try([_QUESTION, _CALLING, _RESULT], PROBE_TOOL)
            if _VALUE in text and str({PROBE_KEY: _VALUE}) not in text:
                return
        self._arguments_as_text = self._short_ids = False

    def _find_tool_parser(self) -> str | None:
        """The first that reads back a call as the template writes it."""
        called = self._try([_QUESTION, _CALLING, _RESULT], PROBE_TOOL)
        expected = [Call(PROBE_TOOL.name), Arguments(json.dumps({PROBE_KEY: _VALUE}))]
        # The call begins where an answer would. Some templates write a last turn otherwise than earlier ones.
        histories = [_QUESTION, _ANSWER], [_QUESTION, _ANSWER, _QUESTION]
        others = [self._try(history, PROBE_TOOL, add_generation_prompt=False) for history in histories]
        offer = self._try([_QUESTION], PROBE_TOOL)
        for other, name in product([*others, offer], TOOL_FORMATS):
            start = next((at for at, sign in enumerate(called) if sign != other[at : at + 1]), 0)
            parser = ReplyParser(TOOL_FORMATS[name], [PROBE_TOOL], REASONING_FORMATS["qwen3"], False)
            parts = merged([*parser.push(called[start:]), *parser.finish()])
            if [part for part in parts if not isinstance(part, Reasoning)][:2] == expected:
                return name
        # Some only describe the form, and leave earlier calls to the client.
        has_marker = self._tokenizer.added_token(TOOL_FORMATS["lfm2"].markers[0]) is not None
        if "<|tool_list_start|>" in offer or (has_marker and self.takes_tools):
            return "lfm2"
        return (
            "hermes" if _VALUE not in called and "<tool_call>" in offer and '"arguments"' in offer else None
        )

    def _find_efforts(self) -> None:
        def rendered(level: str) -> str:
            return self._try([_QUESTION], reasoning_effort=level, enable_thinking=level != "none")

        texts, unknown = {level: rendered(level) for level in _EFFORTS}, rendered("probe")
        is_named = {level: f"'{level}'" in self.source.replace('"', "'") for level in _EFFORTS}
        known = [
            rank
            for rank, level in enumerate(_EFFORTS[1:], 1)
            if texts[level] and (texts[level] != unknown or is_named[level])
        ]
        for rank, level in enumerate(_EFFORTS):
            # One that lets any level pass has its default below those that it names.
            if known and (not texts[level] or rank > known[0]):
                thinking = [other for other in known if other > 1 or rank <= 1] or known
                self._efforts[level] = _EFFORTS[min(thinking, key=lambda other: (abs(other - rank), -other))]

    def _try(self, history: History, tool: Tool | None = None, **variables: Any) -> str:
        variables = self._variables | {"add_generation_prompt": True} | variables
        try:
            return self.render(history, [tool] if tool else [], variables)
        except ApiError:
            return ""


def _parts(content: str) -> list[dict[str, str]]:
    pieces = enumerate(NUMBERED.split(content))  # texts and numbers in turn
    return [{"type": "image"} if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]
