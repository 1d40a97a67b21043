"""The block of thinking with which a reply may begin."""

from dataclasses import dataclass

from xpu_llm.frontend.parsing.cursor import Waits, discard
from xpu_llm.frontend.parsing.parts import Reasoning
from xpu_llm.frontend.parsing.reply import Reply

# How the templates of ChatML and Llama, DeepSeek and Mistral begin the marks between turns.
_TURN_MARKS = ("<|", "<\N{FULLWIDTH VERTICAL LINE}", "[/INST]", "[/TOOL_RESULTS]")


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str

    def is_open(self, prompt_text: str) -> bool:
        """A start marker in an earlier turn, which may be a user's or an example, opens nothing."""
        _, start, thinking = prompt_text.rpartition(self.start)
        return bool(start) and not any(mark in thinking for mark in (self.end, *_TURN_MARKS))

    def read(self, reply: Reply, is_open: bool, other_ends: tuple[str, ...]) -> Waits[None]:
        cursor = reply.cursor
        reply.doubt()
        yield from cursor.space()
        if not ((yield from cursor.skip(self.start)) or is_open or (yield from cursor.sees(self.end))):
            return
        reply.claim()
        cursor.tap, reply.is_thinking = discard, True
        yield from cursor.space()
        trailing_space: list[str] = []

        def think(text: str) -> None:
            if words := text.rstrip():
                reply.parts.append(Reasoning("".join(trailing_space) + words))
                trailing_space.clear()
            trailing_space.append(text[len(words) :])

        yield from cursor.copy_until((self.end, *other_ends), think)
        reply.is_thinking = False
        yield from cursor.skip(self.end)
        _, newline, indentation = (yield from cursor.space()).rpartition("\n")
        if newline:
            reply.content(indentation)
