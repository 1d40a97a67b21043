"""`<tool_call><function=name><parameter=key>value</parameter>...`: Qwen3-Coder and Qwen3.5."""

import re
from collections.abc import Sequence
from typing import Any

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits, discard
from xpu_llm.frontend.parsing.json_calls import copy_arguments, read_calls
from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.parameter_grammar import Spelling, body_rules
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, ToolFormat
from xpu_llm.frontend.parsing.tools import Tool
from xpu_llm.frontend.parsing.xml_values import ValueKind, ValueWriter, properties_of

_START, _END = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^\n<>]*")
_NEWLINE = lark.literal("\n")
_SPELLING = Spelling(
    lark.literal(_PARAMETER),
    lark.literal(">\n"),
    f"\n{_PARAMETER_END}\n",
    tags=(_PARAMETER, _PARAMETER_END, _FUNCTION_END),
    key=r"[^\s<>]([^\n<>]*[^\s<>])?",
)


class QwenXml(ToolFormat):
    markers = (_START, _END)
    ends_thinking = (f"{_START}\n{_FUNCTION}",)  # Qwen3.5 may begin a call without closing its thinking

    def read(self, reply: Reply) -> Waits[None]:
        cursor = reply.cursor
        while (yield from reply.content_until(_START, _FUNCTION)):
            is_marked = yield from cursor.skip(_START)
            yield from cursor.space()
            found = False
            if not (yield from cursor.sees(_FUNCTION)):
                found = yield from read_calls(reply, is_marked=True)
                if not found:
                    continue
            while (yield from cursor.skip(_FUNCTION)) and (name := (yield from _read_name(reply, is_marked))):
                found = True
                yield from _Function(reply, name).read()
                yield from cursor.space()
            if found:
                yield from reply.skip_markup(_END)

    def grammar(self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed) -> str:
        return "\n".join(
            [*lark.tagged_calls(_START, several, token_of), *_call_rules(tools, token_of, embed)]
        )

    def free_grammar(
        self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed, between: Sequence[int]
    ) -> str:
        end = token_of(_END)  # a model that leaves out the opening marker may still write this
        tokens = between if end is None else [*between, end]
        rules = lark.text_or_calls({_START: "body", _FUNCTION: "call"}, token_of, tokens)
        return "\n".join([*rules, *_call_rules(tools, token_of, embed)])

    def written_calls(self, calls: Calls) -> str:
        return "\n".join(_written_call(name, arguments) for name, arguments in calls)


def _call_rules(tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed) -> list[str]:
    """`body` is what follows the opening marker, and `call` what follows `<function=`."""
    heads = [lark.literal(f"{tool.name}>\n") for tool in tools]
    functions = " | ".join(f"{head} body_{index}" for index, head in enumerate(heads))
    rules = [
        f"body: {_NEWLINE} {lark.literal(_FUNCTION)} call {_NEWLINE} {lark.marker(_END, token_of)}",
        f"call: ({functions}) {lark.literal(_FUNCTION_END)}",
    ]
    return rules + [
        rule
        for at, tool in enumerate(tools)
        for rule in body_rules(f"body_{at}", tool, _SPELLING, token_of, embed)
    ]


def _written_call(name: str, arguments: dict[str, Any]) -> str:
    lines = [_START, f"{_FUNCTION}{name}>"]
    for key, value in arguments.items():
        lines += [f"{_PARAMETER}{key}>", value if isinstance(value, str) else dumps(value), _PARAMETER_END]
    return "\n".join([*lines, _FUNCTION_END, _END])


def _read_name(reply: Reply, is_marked: bool) -> Waits[str | None]:
    """Qwen3-Coder often leaves out the opening `<tool_call>`; then only an offered name makes a call."""
    name = yield from reply.offered_name(">\n")
    name = name or (yield from reply.cursor.run(_NAME)).strip()
    return name if (is_marked or name in reply.tools) and (yield from reply.cursor.skip(">")) else None


class _Function:
    def __init__(self, reply: Reply, name: str) -> None:
        self._reply = reply
        self._cursor = reply.cursor
        self._name = name
        self._schema = reply.tools.get(name, Tool(name)).arguments_schema
        self._properties = properties_of(self._schema)
        self._seen: set[str] = set()

    def read(self) -> Waits[None]:
        reply, cursor = self._reply, self._cursor
        reply.open_call(self._name)
        yield from cursor.space()
        if (yield from cursor.sees("{")):
            yield from copy_arguments(cursor, reply.arguments)
        else:
            yield from self._read_parameters()
        yield from reply.claim_if_cut()
        yield from reply.skip_markup(_FUNCTION_END)

    def _read_parameters(self) -> Waits[None]:
        reply, cursor = self._reply, self._cursor
        reply.arguments("{")
        while (yield from cursor.skip_tag(_PARAMETER)):
            key = (yield from cursor.run(_NAME)).strip()
            if not (yield from cursor.skip(">")):
                return
            reply.arguments(f"{', ' if self._seen else ''}{dumps(key)}: ")
            self._seen.add(key)
            value = ValueWriter(ValueKind(self._properties.get(key), self._schema), reply.arguments)
            cursor.tap = discard
            ending = yield from self._copy_value(value)
            reply.claim()
            if ending is None:
                return
            value.close()
            if ending == _FUNCTION_END:
                break
        else:
            if not ((yield from cursor.sees(_FUNCTION_END)) or (yield from cursor.sees(_END))):
                return
        reply.arguments("}")

    def _copy_value(self, value: ValueWriter) -> Waits[str | None]:
        """Returns the tag that ended the value. Nothing escapes tags, so what follows one decides."""
        cursor = self._cursor
        is_block = yield from cursor.skip("\n")
        newline = ""  # the line break before a tag is not part of the value
        while newline or (yield from cursor.copy_until(("\n<", _PARAMETER_END), value.add)):
            newline = newline or ("\n" if (yield from cursor.skip("\n")) else "")
            if (yield from cursor.skip(_PARAMETER_END)):
                space = yield from cursor.space()
                # Within one line of a block, the tag may be inside a JSON string.
                if (newline or "\n" in space or not is_block) and (yield from self._sees_next_tag()):
                    return _PARAMETER_END
                value.add(newline + _PARAMETER_END + space.removesuffix("\n"))
                newline = "\n" if space.endswith("\n") else ""
                continue
            if (yield from self._sees_unseen_parameter()):
                return _PARAMETER
            if (yield from cursor.skip(f"{_FUNCTION_END}\n{_END}")):
                return _FUNCTION_END
            if not (yield from cursor.skip_tag(_PARAMETER_END)):
                value.add(newline)
            newline = ""
        return None

    def _sees_next_tag(self) -> Waits[bool]:
        for tag in (_PARAMETER, _FUNCTION_END, _END):
            if (yield from self._cursor.sees_tag(tag)):
                return True
        return False

    def _sees_unseen_parameter(self) -> Waits[bool]:
        if (yield from self._cursor.sees(_PARAMETER)):
            for key in self._properties:
                if key not in self._seen and (yield from self._cursor.sees(f"{_PARAMETER}{key}>")):
                    return True
        return False
