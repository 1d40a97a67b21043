"""Calls whose keys and values stand in tags: GLM's, MiniMax's, and within its messages Muse Glimmer's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits, discard
from xpu_llm.frontend.parsing.json_calls import copy_arguments
from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.parameter_grammar import Spelling, body_rules
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, MarkedFormat
from xpu_llm.frontend.parsing.tools import Tool
from xpu_llm.frontend.parsing.xml_values import ValueKind, ValueWriter, properties_of

_KEY = re.compile(r'[^\n<>"]*')
_LINE = '"\\n"?'


class Tags(NamedTuple):
    start: str
    end: str


@dataclass
class KeyValue(MarkedFormat):
    block: Tags  # around all calls; empty if there is none
    call: Tags
    name_end: str
    key: Tags
    value: Tags

    def __post_init__(self) -> None:
        self.markers = self.block if self.block.start else (*self.call, *self.key, *self.value)
        self.between_calls = None if self.block.start else "\n"
        self.opening = self.block.start or self.call.start

    def read(self, reply: Reply) -> Waits[None]:
        while (yield from reply.content_until(self.opening)):
            yield from self.read_block(reply)

    def read_block(self, reply: Reply) -> Waits[bool]:
        """Returns whether it had a call."""
        cursor, found = reply.cursor, False
        ends = [self.name_end] if self.name_end else ["\n", "{", self.key.start, self.call.end]
        yield from cursor.skip(self.block.start)
        yield from cursor.space()
        while (yield from cursor.skip(self.call.start)) and (name := (yield from reply.name(*ends))):
            found = True
            cursor.take(len(self.name_end))
            reply.open_call(name)
            yield from cursor.space()
            if (yield from cursor.sees("{")):
                yield from copy_arguments(cursor, reply.arguments)
            else:
                yield from self._read_parameters(reply, reply.tools.get(name, Tool(name)))
            yield from reply.claim_if_cut()
            yield from reply.skip_markup(self.call.end)
            yield from cursor.space()
        if found and self.block.end:
            yield from reply.skip_markup(self.block.end)
        return found

    def _read_parameters(self, reply: Reply, tool: Tool) -> Waits[None]:
        cursor, schema, separator = reply.cursor, tool.arguments_schema, ""
        properties = properties_of(schema)
        reply.arguments("{")
        while (yield from cursor.sees_tag(self.key.start)) and not (yield from cursor.sees(self.call.end)):
            yield from cursor.skip_tag(self.key.start)
            key = (yield from cursor.run(_KEY)).strip()
            is_whole = yield from cursor.skip_tag(self.key.end)
            if self.value.start:
                yield from cursor.space()
            if not (is_whole and (not self.value.start or (yield from cursor.skip_tag(self.value.start)))):
                return
            reply.arguments(f"{separator}{dumps(key)}: ")
            value, separator = ValueWriter(ValueKind(properties.get(key), schema), reply.arguments), ", "
            cursor.tap = discard
            is_whole = yield from self._copy_value(reply, value)
            reply.claim()
            if not is_whole:
                return
            value.close()
        if (yield from cursor.sees_tag(self.call.end)):
            reply.arguments("}")

    def _copy_value(self, reply: Reply, value: ValueWriter) -> Waits[bool]:
        """Nothing escapes tags, so a closing one counts only if another tag follows."""
        cursor = reply.cursor
        while (yield from cursor.copy_through(self.value.end, value.add)):
            space = yield from cursor.space()
            if ("\n" in space or not value.is_in_json_string()) and (
                (yield from cursor.sees_tag(self.key.start)) or (yield from cursor.sees_tag(self.call.end))
            ):
                return True
            value.add(self.value.end + space)
        return False

    def body_rules(
        self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed
    ) -> list[str]:
        calls = " | ".join(f"call_{index}" for index in range(len(tools)))
        rules = [f"call: {calls}", *self.call_rules(tools, token_of, embed)]
        if not self.block.start:
            return ["body: call", *rules]
        start, end = (lark.marker(tag, token_of) for tag in (self.call.start, self.block.end))
        return [f"body: {_LINE} ({start} call {_LINE}){'+' if several else ''} {end}", *rules]

    def call_rules(self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed) -> list[str]:
        """For each tool `call_INDEX`: what follows the tag that opens a call."""
        before_value = f"{_LINE} {lark.marker(self.value.start, token_of)}" if self.value.start else ""
        spelling = Spelling(
            lark.marker(self.key.start, token_of),
            f"{lark.marker(self.key.end, token_of)} {before_value}",
            self.value.end,
            _LINE,
            tags=(self.key.start, self.value.end, self.call.end),
        )
        rules = []
        for index, tool in enumerate(tools):
            head, end = lark.literal(tool.name + self.name_end), lark.marker(self.call.end, token_of)
            rules.append(f"call_{index}: {head} {_LINE} body_{index} {end}")
            rules += body_rules(f"body_{index}", tool, spelling, token_of, embed)
        return rules

    def written_calls(self, calls: Calls) -> str:
        lines = []
        for name, arguments in calls:
            lines.append(self.call.start + name + self.name_end)
            for key, value in arguments.items():
                text = self.value.start + (value if isinstance(value, str) else dumps(value)) + self.value.end
                lines.append(self.key.start + key + self.key.end + "\n" * bool(self.value.start) + text)
            lines.append(self.call.end)
        return "\n".join(filter(None, [self.block.start, *lines, self.block.end])) if lines else ""


def invocations(block: str, prefix: str = "") -> KeyValue:
    call = Tags(f'<{prefix}invoke name="', f"</{prefix}invoke>")
    key, value = Tags(f'<{prefix}parameter name="', '">'), Tags("", f"</{prefix}parameter>")
    return KeyValue(Tags(f"<{block}>", f"</{block}>"), call, '">', key, value)


GLM = KeyValue(
    Tags("", ""),
    Tags("<tool_call>", "</tool_call>"),
    "",
    Tags("<arg_key>", "</arg_key>"),
    Tags("<arg_value>", "</arg_value>"),
)
MINIMAX = invocations("minimax:tool_call")
