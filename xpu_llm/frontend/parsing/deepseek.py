"""A name and its JSON between DeepSeek's markers. V3 and R1 put the JSON into a code fence; V3.1 does not."""

from collections.abc import Sequence

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits
from xpu_llm.frontend.parsing.json_calls import copy_arguments
from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, MarkedFormat
from xpu_llm.frontend.parsing.tools import Tool


def _marker(*words: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{space.join(('tool', *words))}{bar}>"


_ALL, _ALL_END, _SEPARATOR = _marker("calls", "begin"), _marker("calls", "end"), _marker("sep")
_START, _END = _marker("call", "begin"), _marker("call", "end")
_FENCE, _FENCE_END = "\n```json\n", "\n```"


class DeepSeek(MarkedFormat):
    opening, between_calls = _ALL, None
    markers = (_ALL, _ALL_END, _START, _END, _SEPARATOR)

    def __init__(self, has_fence: bool) -> None:
        self._before_name = ("function", _SEPARATOR) if has_fence else ()
        self._after_name, self._after_arguments = (_FENCE, _FENCE_END) if has_fence else (_SEPARATOR, "")

    def read(self, reply: Reply) -> Waits[None]:
        cursor = reply.cursor
        while (yield from reply.content_until(_ALL)):
            cursor.take(len(_ALL))
            found = False
            yield from cursor.space()
            while (yield from cursor.skip(_START + "".join(self._before_name))):
                if (name := (yield from reply.name(self._after_name))) is None:
                    break
                found = True
                cursor.take(len(self._after_name))
                reply.open_call(name)
                yield from copy_arguments(cursor, reply.arguments)
                yield from reply.claim_if_cut()
                for markup in filter(None, (self._after_arguments.strip(), _END)):
                    yield from reply.skip_markup(markup)
                yield from cursor.space()
            if found:
                yield from reply.skip_markup(_ALL_END)

    def body_rules(
        self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed
    ) -> list[str]:
        def head(name: str) -> str:
            return f"{lark.literal(name)} {lark.marker(self._after_name, token_of)}"

        call = f"{lark.marked(token_of, _START, *self._before_name)} call"
        calls = lark.repeated(call, '"\\n"?', several)
        body = f"body: {calls} {lark.marker(_ALL_END, token_of)}"
        return [
            body,
            *lark.call_rules(tools, head, lark.marked(token_of, self._after_arguments, _END), embed),
        ]

    def written_calls(self, calls: Calls) -> str:
        before, after = _START + "".join(self._before_name), self._after_arguments + _END
        written = "".join(
            before + name + self._after_name + dumps(arguments) + after for name, arguments in calls
        )
        return written and _ALL + written + _ALL_END
