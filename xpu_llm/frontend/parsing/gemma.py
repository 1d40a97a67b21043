"""`<|tool_call>call:name{key:<|"|>text<|"|>,other:1}<tool_call|>`: Gemma 4."""

import re
from collections.abc import Sequence
from typing import Any

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits
from xpu_llm.frontend.parsing.json_text import copy_value, dumps
from xpu_llm.frontend.parsing.parameter_grammar import Spelling, body_rules
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, MarkedFormat
from xpu_llm.frontend.parsing.tools import Tool

_START, _END, _QUOTE, _CALL = "<|tool_call>", "<tool_call|>", '<|"|>', "call:"
_BARE_KEY = r"[\w.-]+"
_SPELLING = Spelling("", '":"', separator=",", tags=(_QUOTE,), quote=_QUOTE, key=_BARE_KEY, around=("{", "}"))


class Gemma(MarkedFormat):
    opening, between_calls = _START, ""
    markers = (_START, _END, _QUOTE)
    ends_thinking = (_START,)

    def read(self, reply: Reply) -> Waits[None]:
        cursor = reply.cursor
        while (yield from reply.content_until(_START)):
            cursor.take(len(_START))
            if (yield from cursor.skip(_CALL)) and (name := (yield from reply.name("{"))):
                reply.open_call(name)
                yield from copy_value(cursor, reply.arguments, _QUOTE)
                yield from reply.claim_if_cut()
                yield from reply.skip_markup(_END)

    def body_rules(
        self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed
    ) -> list[str]:
        calls = " | ".join(f"{lark.literal(tool.name)} body_{index}" for index, tool in enumerate(tools))
        rules = [f"body: {lark.literal(_CALL)} ({calls}) {lark.marker(_END, token_of)}"]
        for index, tool in enumerate(tools):
            rules += body_rules(f"body_{index}", tool, _SPELLING, token_of, embed)
        return rules

    def written_calls(self, calls: Calls) -> str:
        return "".join(f"{_START}{_CALL}{name}{_written(arguments)}{_END}" for name, arguments in calls)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        keys = (key if re.fullmatch(_BARE_KEY, key) else dumps(key) for key in value)
        return (
            "{"
            + ",".join(f"{key}:{_written(own)}" for key, own in zip(keys, value.values(), strict=True))
            + "}"
        )
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) and _QUOTE not in value else dumps(value)
