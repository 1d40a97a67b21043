"""Replies that are a series of messages, each with a header that says whom it is for: gpt-oss's Harmony,
and Muse Glimmer's form of it. The prompt ends within the first header.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits, discard
from xpu_llm.frontend.parsing.json_calls import copy_arguments
from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.key_value import invocations
from xpu_llm.frontend.parsing.reasoning import ReasoningFormat, think_until
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import Calls, ToolFormat
from xpu_llm.frontend.parsing.tools import Tool

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_WITHIN_HEADER = _START, _CHANNEL, _CONSTRAIN
_WORDS = re.compile(r"[^\n<]*")
_ATEM = invocations("atem:function_calls", "atem:")


class Messages(ToolFormat):
    """By itself it takes only the calls. With its `Channels` it also parts the thinking from the answer."""

    ends: tuple[str, ...]  # of a message; the first where another follows
    recipient: str  # before a tool's name in a header
    before_call: tuple[str, ...]  # in a header, up to that
    before_thinking: str

    @abstractmethod
    def thinks(self, header: str) -> bool: ...

    @abstractmethod
    def read_call(self, reply: Reply, header: str) -> Waits[bool]:
        """Returns whether the message was one."""

    @abstractmethod
    def call_rules(self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed) -> list[str]:
        """The rule `call`: what follows `recipient`."""

    @abstractmethod
    def written_call(self, name: str, arguments: dict[str, Any]) -> str:
        """Likewise."""

    def read(self, reply: Reply) -> Waits[None]:
        while (yield from reply.content_until(_START, _CHANNEL, self.recipient)):
            if (header := (yield from _read_header(reply))) and (yield from self.read_call(reply, header)):
                for end in self.ends:
                    yield from reply.skip_markup(end)

    def grammar(self, tools: Sequence[Tool], several: bool, token_of: lark.TokenOf, embed: lark.Embed) -> str:
        call = f"{lark.marked(token_of, *self.before_call, self.recipient)} call"
        calls = lark.repeated(call, lark.marked(token_of, self.ends[0], _START, "assistant"), several)
        return "\n".join([f"start: {calls}", *self.call_rules(tools, token_of, embed)])

    def written_calls(self, calls: Calls) -> str:
        opening = "".join((*self.before_call, self.recipient))
        return f"{self.ends[0]}{_START}assistant".join(opening + self.written_call(*call) for call in calls)


def _read_header(reply: Reply) -> Waits[str | None]:
    """Through the marker that ends it. None if there is no such."""
    cursor, pieces = reply.cursor, []
    while True:
        pieces.append((yield from cursor.run(_WORDS)))
        if (yield from cursor.skip(_MESSAGE)):
            return "".join(pieces)
        for marker in _WITHIN_HEADER:
            if (yield from cursor.skip(marker)):
                pieces.append(marker)
                break
        else:
            return None


class Harmony(Messages):
    ends = "<|end|>", "<|call|>", "<|return|>"
    markers = *_WITHIN_HEADER, _MESSAGE, *ends
    recipient, before_call = "to=functions.", (_CHANNEL, "commentary ")
    before_thinking, before_answer = f"{_CHANNEL}analysis{_MESSAGE}", (_CHANNEL, "final", _MESSAGE)

    def thinks(self, header: str) -> bool:
        return f"{_CHANNEL}analysis" in header

    def read_call(self, reply: Reply, header: str) -> Waits[bool]:
        rest = header.partition(self.recipient)[2]
        offered = [name for name in reply.tools if rest.startswith(name) and rest[len(name) :][:1] in " <"]
        if not (name := max(offered, key=len, default=re.split("[ <]", rest)[0])):
            return False
        reply.open_call(name)
        yield from copy_arguments(reply.cursor, reply.arguments)
        yield from reply.claim_if_cut()
        return True

    def call_rules(self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed) -> list[str]:
        channel, constrain, message = (lark.marker(m, token_of) for m in (_CHANNEL, _CONSTRAIN, _MESSAGE))
        rest = f'header: ({channel} "commentary")? (" "? {constrain} "json" | " json")? {message}'
        return [rest, *lark.call_rules(tools, lambda name: f"{lark.literal(name)} header", "", embed)]

    def free_grammar(
        self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed, between: Sequence[int]
    ) -> str:
        rules = lark.text_or_calls({self.recipient: "call"}, token_of, _tokens(self, token_of, between))
        return "\n".join([*rules, *self.call_rules(tools, token_of, embed)])

    def written_call(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{name} {_CONSTRAIN}json{_MESSAGE}{dumps(arguments)}"


class Muse(Messages):
    ends = "<|eom|>", "<|eot|>"
    markers = _START, _MESSAGE, *ends, *_ATEM.markers
    recipient, before_call = "to=", (" ",)
    before_thinking, before_answer = f"to=self{_MESSAGE}", (" to=user", _MESSAGE)

    def thinks(self, header: str) -> bool:
        return header.endswith("to=self")

    def read_call(self, reply: Reply, header: str) -> Waits[bool]:
        if self.recipient not in header or header.endswith(("to=self", "to=user")):
            return False
        return (yield from reply.cursor.sees_tag(_ATEM.opening)) and (yield from _ATEM.read_block(reply))

    def call_rules(self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed) -> list[str]:
        opening = lark.marked(token_of, _MESSAGE, _ATEM.block.start, "\n", _ATEM.call.start)
        calls = " | ".join(f"{lark.literal(tool.name)} {opening} call_{at}" for at, tool in enumerate(tools))
        return [
            f"call: ({calls}) {lark.marked(token_of, chr(10), _ATEM.block.end)}",
            *_ATEM.call_rules(tools, token_of, embed),
        ]

    def free_grammar(
        self, tools: Sequence[Tool], token_of: lark.TokenOf, embed: lark.Embed, between: Sequence[int]
    ) -> str:
        return _ATEM.free_grammar(tools, token_of, embed, _tokens(self, token_of, between))

    def written_call(self, name: str, arguments: dict[str, Any]) -> str:
        return name + _MESSAGE + _ATEM.written_calls([(name, arguments)])


def _tokens(dialect: Messages, token_of: lark.TokenOf, others: Sequence[int]) -> list[int]:
    own = (token_of(marker) for marker in dialect.markers if marker not in _ATEM.markers)
    return sorted({*others, *(token for token in own if token is not None)} - {*map(token_of, _ATEM.markers)})


class Channels(ReasoningFormat):
    def __init__(self, dialect: Messages) -> None:
        super().__init__(dialect.before_thinking, dialect.ends[0])
        self.dialect = dialect

    @property
    def markers(self) -> tuple[str, ...]:
        return self.dialect.markers

    @property
    def before_answer(self) -> str:
        return "".join(self.dialect.before_answer)

    def is_used_by(self, template: str) -> bool:
        return self.start in template

    def read(self, reply: Reply, is_open: bool, tool_format: ToolFormat | None) -> Waits[None]:
        """Thinking comes first in a reply. Any that follows an answer or a call is dropped."""
        cursor, dialect = reply.cursor, self.dialect
        stops, lead = (*dialect.ends, _START, _CHANNEL), "\n\n" * is_open
        if is_open:
            yield from think_until(reply, stops)
        reply.doubt()
        yield from cursor.space()
        is_at_header = yield from cursor.sees(dialect.recipient)
        while is_at_header or (yield from reply.content_until(*stops)):
            is_at_header = False
            if (yield from _skip_end(reply, dialect)):
                reply.claim()
                continue
            header = yield from _read_header(reply)
            if header is None:
                yield from reply.claim_if_cut()
            elif tool_format is not None and (yield from dialect.read_call(reply, header)):
                continue
            elif not dialect.thinks(header):
                reply.claim()
            elif reply.has_answer:
                reply.claim()
                cursor.tap = discard
                yield from cursor.copy_until(stops)
            else:
                yield from think_until(reply, stops, lead)
                lead = "\n\n"


def _skip_end(reply: Reply, dialect: Messages) -> Waits[bool]:
    for end in dialect.ends:
        if (yield from reply.cursor.skip(end)):
            return True
    return False
