"""Writes a chat: answers to standard output, thinking and notes to standard error."""

import os
import sys
from typing import TextIO

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_SPELLED_OUT = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {ord("\r"): ""}


def harmless(text: str) -> str:
    """A terminal would obey control characters. Each is treated alone, so text may be cut anywhere."""
    return text.translate(_SPELLED_OUT)


class Display:
    def __init__(self) -> None:
        self._dims = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"
        self._open_line: TextIO | None = None
        self._is_thinking = False

    def answer(self, text: str) -> None:
        if text and self._is_thinking:
            self._is_thinking = False
            self._end_line()
            self._write(sys.stderr, "\n")
        self._write(sys.stdout, text)

    def thinking(self, text: str) -> None:
        if text and not self._is_thinking:
            self.note("Thinking:")
            self._is_thinking = True
        self._write(sys.stderr, text, dim=True)

    def note(self, text: str, dim: bool = True) -> None:
        self._is_thinking = False
        self._end_line()
        self._write(sys.stderr, f"{text}\n", dim)

    def _end_line(self) -> None:
        if self._open_line is not None:
            self._write(self._open_line, "\n")

    def _write(self, file: TextIO, text: str, dim: bool = False) -> None:
        if shown := harmless(text):
            self._open_line = None if shown.endswith("\n") else file
            file.write(f"\x1b[2m{shown}\x1b[0m" if dim and self._dims else shown)
            file.flush()
