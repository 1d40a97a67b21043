"""Reads text that is still arriving.

A parser is a generator that yields when it must wait for more. No method answers before the answer is
certain, so a parser cannot tell how the text was cut; none goes back, so its time is linear.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
Waits = Generator[None, None, _Result]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    pass


class Cursor:
    def __init__(self) -> None:
        self.tap: Sink = discard  # gets all text that is consumed
        self.ended = False
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self, count: int = 1) -> Waits[str]:
        """Shorter than `count` only at the end of the text."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def take(self, count: int = 1) -> str:
        """Consumes characters that are known to have arrived."""
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        if taken:
            self.tap(taken)
        return taken

    def sees(self, word: str) -> Waits[bool]:
        while True:
            ahead = self._text[self._at : self._at + len(word)]
            if ahead == word or self.ended or not word.startswith(ahead):
                return ahead == word
            yield

    def skip(self, word: str) -> Waits[bool]:
        if seen := (yield from self.sees(word)):
            self.take(len(word))
        return seen

    def sees_tag(self, tag: str) -> Waits[bool]:
        """As `sees`, and also true if the text ends before the tag does."""
        return (yield from self.sees(tag)) or tag.startswith(self._text[self._at : self._at + len(tag)])

    def skip_tag(self, tag: str) -> Waits[bool]:
        """Skips the tag, or as much of it as there is before the text ends."""
        return (yield from self.sees_tag(tag)) and bool(self.take(len(tag)))

    def copy_run(self, characters: re.Pattern[str], sink: Sink) -> Waits[None]:
        """`characters` is one character class with a star."""
        while True:
            if (match := characters.match(self._text, self._at)) and match.end() > self._at:
                sink(self.take(match.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Waits[str]:
        pieces: list[str] = []
        yield from self.copy_run(characters, pieces.append)
        return "".join(pieces)

    def space(self) -> Waits[str]:
        return self.run(_SPACE)

    def copy_until(self, markers: tuple[str, ...], sink: Sink = discard) -> Waits[str | None]:
        """Stops before the first of the markers, none of which may contain another, and returns it."""
        whole, begun = _patterns(markers)
        longest = max(map(len, markers), default=0)
        while True:
            stop = len(self._text)
            if found := whole.search(self._text, self._at):
                stop = found.start()
            elif not self.ended and (tail := begun.search(self._text, max(self._at, stop - longest))):
                stop = tail.start()
            if stop > self._at:
                sink(self.take(stop - self._at))
            if found or self.ended:
                return found[0] if found else None
            yield

    def copy_through(self, tag: str, sink: Sink) -> Waits[bool]:
        """Copies the text before the tag, and skips that. A tag that the text's end cuts off is dropped."""
        while (yield from self.copy_until((tag[0],), sink)):
            if (yield from self.sees_tag(tag)):
                return self.take(len(tag)) == tag
            sink(self.take())
        return False


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    whole = [re.escape(marker) for marker in markers]
    begun = [re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))]
    return re.compile("|".join(whole) or "(?!)"), re.compile("|".join(begun) or "(?!)")
