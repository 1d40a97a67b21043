"""The one parser of streamed and unstreamed replies."""

import re
from collections.abc import Sequence

from xpu_llm.frontend.parsing.cursor import Waits
from xpu_llm.frontend.parsing.parts import Content, Part, merged
from xpu_llm.frontend.parsing.reasoning import ReasoningFormat
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import ToolFormat
from xpu_llm.frontend.parsing.tools import Tool

_SURROGATE = re.compile(r"[\ud800-\udfff]")


class ReplyParser:
    """`merged` of all the parts is the same however the text is cut. No text makes it raise."""

    def __init__(
        self,
        tool_format: ToolFormat | None,
        tools: Sequence[Tool],
        reasoning: ReasoningFormat | None,
        starts_in_reasoning: bool,
    ) -> None:
        self._passes_through = tool_format is None and reasoning is None
        self._reply = Reply(tools)
        self._reader = _read(self._reply, tool_format, reasoning, starts_in_reasoning)

    @property
    def is_thinking(self) -> bool:
        return self._reply.is_thinking

    def push(self, text: str) -> list[Part]:
        if self._passes_through:
            return [Content(text)] if text else []
        self._reply.cursor.feed(_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text))
        return self._advance()

    def finish(self) -> list[Part]:
        self._reply.cursor.ended = True
        return self._advance()

    def _advance(self) -> list[Part]:
        next(self._reader, None)
        parts = merged(self._reply.parts)
        self._reply.parts.clear()
        return parts


def _read(
    reply: Reply, tool_format: ToolFormat | None, reasoning: ReasoningFormat | None, starts_in_reasoning: bool
) -> Waits[None]:
    if reasoning is not None:
        yield from reasoning.read(reply, starts_in_reasoning, tool_format)
    elif tool_format is None:
        yield from reply.content_until()
    else:
        yield from tool_format.read(reply)
