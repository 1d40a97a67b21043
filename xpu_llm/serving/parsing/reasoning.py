"""The block of thinking with which a reply may begin."""

from dataclasses import dataclass

from xpu_llm.serving.parsing.cursor import Waits, discard
from xpu_llm.serving.parsing.parts import Reasoning
from xpu_llm.serving.parsing.reply import Reply


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str

    def is_open(self, prompt_text: str) -> bool:
        """Only a marker at the very end counts: one before it may be a user's, or an example."""
        return prompt_text.rstrip().endswith(self.start)

    def read(self, reply: Reply, is_open: bool) -> Waits[None]:
        cursor = reply.cursor
        reply.doubt()
        yield from cursor.space()
        if not ((yield from cursor.skip(self.start)) or is_open or (yield from cursor.sees(self.end))):
            return
        reply.claim()
        cursor.tap = discard
        yield from cursor.space()
        trailing_space: list[str] = []

        def think(text: str) -> None:
            if words := text.rstrip():
                reply.parts.append(Reasoning("".join(trailing_space) + words))
                trailing_space.clear()
            trailing_space.append(text[len(words) :])

        yield from cursor.copy_until((self.end,), think)
        yield from cursor.skip(self.end)
        _, newline, indentation = (yield from cursor.space()).rpartition("\n")
        if newline:
            reply.content(indentation)
