"""The reply that a format reads, and the parts that it has made of it."""

import re
from collections.abc import Sequence
from itertools import product

from xpu_llm.frontend.parsing.cursor import Cursor, Waits
from xpu_llm.frontend.parsing.parts import Arguments, Call, Content, Part
from xpu_llm.frontend.parsing.tools import Tool

_PLAIN_NAME = re.compile(r"[\w.-]*")


class Reply:
    """Text read after a marker is held in doubt, and is content unless the format then claims it."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.cursor = Cursor()
        self.tools = {tool.name: tool for tool in tools}
        self.parts: list[Part] = []
        self._doubtful: list[str] = []
        self._blank: list[str] | None = []  # the content since the last markup, while it is only whitespace
        self._has_markup = False
        self.is_thinking = False
        self.has_answer = False  # content or a call

    def content_until(self, *markers: str) -> Waits[str | None]:
        """Passes content on, and stops before the marker that it returns."""
        self.release()
        marker = yield from self.cursor.copy_until(markers)
        self.doubt()
        if marker is None and self._blank and not self._has_markup:
            self.parts.append(Content("".join(self._blank)))
        return marker

    def doubt(self) -> None:
        self.cursor.tap = self._doubtful.append

    def release(self) -> None:
        """What is in doubt is content, and so is what is read next."""
        self.content("".join(self._doubtful))
        self._doubtful.clear()
        self.cursor.tap = self.content

    def claim(self) -> None:
        """What is in doubt is markup."""
        self._doubtful.clear()
        self._blank = []
        self._has_markup = True
        self.doubt()

    def content(self, text: str) -> None:
        if self._blank is None:
            self.parts.append(Content(text))
            return
        self._blank.append(text)
        if text.strip():
            self.parts.append(Content("".join(self._blank)))
            self._blank, self.has_answer = None, True

    def open_call(self, name: str) -> None:
        self.claim()
        self.parts.append(Call(name))
        self.has_answer = True

    def arguments(self, text: str) -> None:
        self._doubtful.clear()
        self.parts.append(Arguments(text))

    def skip_markup(self, marker: str) -> Waits[bool]:
        """Claims the marker if it comes next, and the separators before it."""
        yield from self.cursor.space()
        if not ((yield from self.cursor.sees_tag(marker)) and (yield from self.cursor.peek())):
            return False
        if (unclaimed := "".join(self._doubtful)).replace(",", "").strip():
            self.content(unclaimed)
        self.cursor.take(len(marker))
        self.claim()
        return True

    def claim_if_cut(self) -> Waits[None]:
        """The last characters of a call that the reply's end cuts off are no content."""
        if not (yield from self.cursor.peek()):
            self.claim()

    def name(self, *before: str) -> Waits[str | None]:
        """Reads an offered name or a plain one, if one of those texts follows it."""
        if (name := (yield from self.offered_name(*before))) is not None:
            return name
        name = yield from self.cursor.run(_PLAIN_NAME)
        for end in before:
            if name and (yield from self.cursor.sees(end)):
                return name
        return None

    def offered_name(self, *before: str) -> Waits[str | None]:
        """Reads a tool's name that stands unquoted, even one with characters that would end a name."""
        for name, end in product(self.tools, before):
            if (yield from self.cursor.sees(name + end)):
                return self.cursor.take(len(name))
        return None
