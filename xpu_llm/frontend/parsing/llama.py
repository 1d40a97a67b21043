"""`{"name": ..., "parameters": {...}}`, with or without `<|python_tag|>` before it: Llama 3.1 to 3.3."""

from collections.abc import Sequence

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits
from xpu_llm.frontend.parsing.json_calls import read_calls
from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, ToolFormat
from xpu_llm.frontend.parsing.tools import Tool

_SEPARATOR = "; "


class LlamaJson(ToolFormat):
    """Llama 4 has two tags in place of the one, around the calls or before them."""

    def __init__(self, tag: str = "<|python_tag|>", end: str = "") -> None:
        self._tag, self._end, self.markers = tag, end, tuple(filter(None, (tag, end)))

    def read(self, reply: Reply) -> Waits[None]:
        while (yield from reply.content_until(self._tag, "{", "[")):
            is_marked = yield from reply.cursor.skip(self._tag)
            yield from reply.cursor.skip(self._end)
            while (yield from read_calls(reply, is_marked=is_marked)):
                if self._end:
                    yield from reply.skip_markup(self._end)
                if not (yield from reply.skip_markup(";")):
                    break

    def grammar(self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed) -> str:
        calls = lark.repeated("call", lark.literal(_SEPARATOR), several)
        tag = "" if token_of(self._tag) is None else f"{lark.marker(self._tag, token_of)}? "
        return "\n".join([f"start: {tag}{calls}", *lark.call_object_rules(tools, "parameters", embed)])

    def free_grammar(
        self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed, between: Sequence[int]
    ) -> str:
        """No marker need come before a call, so a reply is either calls or text that names no tool."""
        names = "|".join(lark.escaped(dumps(tool.name)[1:-1]) for tool in tools)
        text = lark.text_without(rf"""["']name["']\s*:\s*["']({names})["']""", lark.escaped(self._tag))
        calls = self.grammar(tools, True, token_of, embed).replace("start:", "calls:", 1)
        thinking = "".join(f"(TEXT? <[{token}]>)? " for token in between)
        return "\n".join([f"start: {thinking}(calls | TEXT?)", f"TEXT: {text}", calls])

    def written_calls(self, calls: Calls) -> str:
        return _SEPARATOR.join(dumps({"name": name, "parameters": arguments}) for name, arguments in calls)
