"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`: Hermes, Qwen2.5 and Qwen3."""

from collections.abc import Sequence

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits
from xpu_llm.frontend.parsing.json_calls import read_calls
from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, MarkedFormat
from xpu_llm.frontend.parsing.tools import Tool

_START, _END = "<tool_call>", "</tool_call>"
_NEWLINE = lark.literal("\n")


class Hermes(MarkedFormat):
    opening = _START
    markers = (_START, _END)

    def read(self, reply: Reply) -> Waits[None]:
        while (yield from reply.content_until(_START)):
            reply.cursor.take(len(_START))
            if (yield from read_calls(reply, is_marked=True)):
                yield from reply.skip_markup("}")  # one too many is a common slip
                yield from reply.skip_markup(_END)

    def body_rules(
        self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed
    ) -> list[str]:
        body = f"body: {_NEWLINE} call {_NEWLINE} {lark.marker(_END, token_of)}"
        return [body, *lark.call_object_rules(tools, "arguments", embed)]

    def written_calls(self, calls: Calls) -> str:
        objects = (dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
        return "\n".join(f"{_START}\n{call}\n{_END}" for call in objects)
