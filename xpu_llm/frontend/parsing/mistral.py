"""`[TOOL_CALLS][{"name": ..., "arguments": {...}}]`, and the newer `[TOOL_CALLS]name[ARGS]{...}`."""

import re
from collections.abc import Sequence

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits
from xpu_llm.frontend.parsing.json_calls import copy_arguments, read_calls
from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, ToolFormat
from xpu_llm.frontend.parsing.tools import Tool

_START, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_NAME = re.compile(r"[^\s\[{]*")


class Mistral(ToolFormat):
    markers = (_START, _ID, _ARGUMENTS)
    ends_thinking = (_START,)

    def read(self, reply: Reply) -> Waits[None]:
        cursor = reply.cursor
        while (yield from reply.content_until(_START)):
            cursor.take(len(_START))
            name = yield from reply.offered_name(_ARGUMENTS)
            yield from cursor.space()
            if name := name or (yield from cursor.run(_NAME)):
                yield from _read_named_call(reply, name)
            elif not (yield from cursor.sees(_START)):
                yield from read_calls(reply, is_marked=True)

    def grammar(self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed) -> str:
        repeats = "+" if several and token_of(_ARGUMENTS) is not None else ""
        start = f"start: ({lark.marker(_START, token_of)} body){repeats}"
        return "\n".join([start, *_body_rules(tools, several, token_of, embed)])

    def free_grammar(
        self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed, between: Sequence[int]
    ) -> str:
        rules = lark.text_or_calls({_START: "body"}, token_of, between)
        return "\n".join([*rules, *_body_rules(tools, True, token_of, embed)])

    def written_calls(self, calls: Calls) -> str:
        objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return _START + dumps(objects) if calls else ""

    def written_result(self, text: str) -> str:
        return f"[TOOL_RESULTS]{text}[/TOOL_RESULTS]"


def _body_rules(tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed) -> list[str]:
    if token_of(_ARGUMENTS) is None:  # the tokenizer tells which form the model has learnt
        calls = lark.repeated("call", '", "', several)
        return [f'body: " "? "[" {calls} "]"', *lark.call_object_rules(tools, "arguments", embed)]

    def head(name: str) -> str:
        return f"{lark.literal(name)} {lark.marker(_ARGUMENTS, token_of)}"

    return ["body: call", *lark.call_rules(tools, head, "", embed)]


def _read_named_call(reply: Reply, name: str) -> Waits[None]:
    cursor = reply.cursor
    if (yield from cursor.skip(_ID)):
        yield from cursor.run(_NAME)
    yield from cursor.space()
    if not ((yield from cursor.skip(_ARGUMENTS)) or (yield from cursor.sees("{"))):
        return
    reply.open_call(name)
    yield from cursor.space()
    if (yield from cursor.sees(_START)):
        reply.arguments("{}")
    elif not (yield from copy_arguments(cursor, reply.arguments)):
        yield from reply.claim_if_cut()
