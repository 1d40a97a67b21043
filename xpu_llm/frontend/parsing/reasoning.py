"""The block of thinking with which a reply may begin."""

from dataclasses import dataclass

from xpu_llm.frontend.parsing.cursor import Waits, discard
from xpu_llm.frontend.parsing.parts import Reasoning
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tool_format import ToolFormat

# How the templates of ChatML and Llama, DeepSeek and Mistral begin the marks between turns.
_TURN_MARKS = ("<|", "<\N{FULLWIDTH VERTICAL LINE}", "[/INST]", "[/TOOL_RESULTS]")


@dataclass
class ReasoningFormat:
    start: str
    end: str
    label: str = ""  # that follows the start

    @property
    def markers(self) -> tuple[str, ...]:
        """They may be special tokens, and must stay in the decoded text."""
        return self.start, self.end

    @property
    def before_answer(self) -> str:
        """What the prompt must end with for the model to answer at once."""
        return ""

    def is_used_by(self, template: str) -> bool:
        return self.start in template or self.end in template

    def is_open(self, prompt_text: str) -> bool:
        """A start marker in an earlier turn, which may be a user's or an example, opens nothing."""
        _, start, thinking = prompt_text.rpartition(self.start)
        return bool(start) and not any(mark in thinking for mark in (self.end, *_TURN_MARKS))

    def read(self, reply: Reply, is_open: bool, tool_format: ToolFormat | None) -> Waits[None]:
        """The whole reply."""
        yield from self._read_thinking(reply, is_open, tool_format.ends_thinking if tool_format else ())
        yield from reply.content_until() if tool_format is None else tool_format.read(reply)

    def _read_thinking(self, reply: Reply, is_open: bool, other_ends: tuple[str, ...]) -> Waits[None]:
        cursor = reply.cursor
        reply.doubt()
        yield from cursor.space()
        if has_start := (yield from cursor.skip(self.start)):
            yield from cursor.skip_tag(self.label)
        if not (has_start or is_open or (yield from cursor.sees(self.end))):
            return
        yield from think_until(reply, (self.end, *other_ends))
        yield from cursor.skip(self.end)
        _, newline, indentation = (yield from cursor.space()).rpartition("\n")
        if newline:
            reply.content(indentation)


def think_until(reply: Reply, ends: tuple[str, ...], lead: str = "") -> Waits[None]:
    """Stops before one of the ends. `lead` goes before its first words."""
    reply.claim()
    reply.cursor.tap, reply.is_thinking = discard, True
    yield from reply.cursor.space()
    trailing_space = [lead]

    def think(text: str) -> None:
        if words := text.rstrip():
            reply.parts.append(Reasoning("".join(trailing_space) + words))
            trailing_space.clear()
        trailing_space.append(text[len(words) :])

    yield from reply.cursor.copy_until(ends, think)
    reply.is_thinking = False
