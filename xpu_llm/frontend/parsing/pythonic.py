"""`[name(key=value), other()]`: Llama 4 by itself, and LFM2 between two markers."""

import re
from collections.abc import Sequence
from typing import Any

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits
from xpu_llm.frontend.parsing.json_calls import copy_arguments
from xpu_llm.frontend.parsing.json_text import copy_value, dumps
from xpu_llm.frontend.parsing.parameter_grammar import Spelling, body_rules
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, ToolFormat
from xpu_llm.frontend.parsing.tools import Tool

_KEY = re.compile(r"[\w.-]*")
_SPELLING = Spelling("", '"="', separator=", ")


class Pythonic(ToolFormat):
    """Where a list needs no marker, it is one of calls only if it begins with an offered tool."""

    def __init__(self, start: str, end: str, needs_markers: bool) -> None:
        self.markers, self._needs_markers = (start, end), needs_markers

    def read(self, reply: Reply) -> Waits[None]:
        cursor, (start, end) = reply.cursor, self.markers
        while (yield from reply.content_until(start, *() if self._needs_markers else "[")):
            is_marked, found = (yield from cursor.skip(start)), False
            yield from cursor.space()
            goes_on = yield from cursor.skip("[")
            while goes_on:
                yield from cursor.space()
                name = yield from (reply.name if is_marked or found else reply.offered_name)("(")
                if name is None:
                    break
                found = True
                cursor.take()
                reply.open_call(name)
                is_whole = yield from _read_arguments(reply)
                if is_whole:
                    reply.claim()
                yield from reply.claim_if_cut()
                yield from cursor.space()
                goes_on = is_whole and (yield from cursor.skip(","))
            if found:
                yield from reply.skip_markup("]")
                yield from reply.skip_markup(end)

    def grammar(self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed) -> str:
        start = lark.marker(self.markers[0], token_of) if self._needs_markers else ""
        return "\n".join([f"start: {start} body", *self._body_rules(tools, several, token_of, embed)])

    def free_grammar(
        self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed, between: Sequence[int]
    ) -> str:
        rules = self._body_rules(tools, True, token_of, embed)
        if self._needs_markers:
            return "\n".join([*lark.text_or_calls({self.markers[0]: "body"}, token_of, between), *rules])
        names = "|".join(lark.escaped(tool.name) for tool in tools)
        text = lark.text_without(rf"\[\s*({names})\(", lark.escaped(self.markers[0]))
        thinking = "".join(f"(TEXT? <[{token}]>)? " for token in between)
        return "\n".join([f"start: {thinking}(body | TEXT?)", f"TEXT: {text}", *rules])

    def _body_rules(
        self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed
    ) -> list[str]:
        end = lark.marker(self.markers[1], token_of) if self._needs_markers else ""
        rules = [f'body: first_call {"later_call*" if several else ""} "]" {end}']
        # The bracket and the name are one terminal, so that the lexer does not take them for free text.
        for rule, before in (("first_call", "["), ("later_call", ", ")):
            heads = (lark.literal(f"{before}{tool.name}(") for tool in tools)
            rules.append(f"{rule}: " + " | ".join(f'{head} body_{at} ")"' for at, head in enumerate(heads)))
        for index, tool in enumerate(tools):
            rules += body_rules(f"body_{index}", tool, _SPELLING, token_of, embed)
        return rules

    def written_calls(self, calls: Calls) -> str:
        start, end = self.markers if self._needs_markers else ("", "")
        return f"{start}[{', '.join(_written(*call) for call in calls)}]{end}" if calls else ""


def _written(name: str, arguments: dict[str, Any]) -> str:
    if not all(key and _KEY.fullmatch(key) for key in arguments):
        return f"{name}({dumps(arguments)})"
    return f"{name}({', '.join(f'{key}={dumps(value)}' for key, value in arguments.items())})"


def _read_arguments(reply: Reply) -> Waits[bool]:
    """Through the closing bracket. Returns whether they were whole."""
    cursor, separator = reply.cursor, ""
    yield from cursor.space()
    if (yield from cursor.sees("{")):
        return (yield from copy_arguments(cursor, reply.arguments)) and (yield from cursor.skip(")"))
    reply.arguments("{")
    while not (yield from cursor.skip(")")):
        key = yield from cursor.run(_KEY)
        yield from cursor.space()
        if not (key and (yield from cursor.skip("="))):
            return False
        reply.arguments(f"{separator}{dumps(key)}: ")
        if not (yield from copy_value(cursor, reply.arguments)):
            return False
        yield from cursor.space()
        if not ((yield from cursor.skip(",")) or (yield from cursor.sees(")"))):
            return False
        separator = ", "
        yield from cursor.space()
    reply.arguments("}")
    return True
