"""The loop of a chat: reads a line, streams the reply, keeps the history."""

import io
import re
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib import import_module

from xpu_llm.cli.chat.client import ChatClient, Piece, ReplyError
from xpu_llm.cli.chat.display import Display

_HELP = "/clear forgets the chat so far, /exit or Ctrl-D ends it, and Ctrl-C stops a reply."


@dataclass
class _Reply:
    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None
    asked_at: float = field(default_factory=time.perf_counter)
    first_at: float = 0
    last_at: float = 0

    def add(self, piece: Piece) -> None:
        if piece.text or piece.thinking or piece.finish_reason:
            self.last_at = time.perf_counter()
            self.first_at = self.first_at or self.last_at
            self.tokens += 1  # stands if the server's own count, which comes last, never arrives
        self.text += piece.text
        self.tokens = piece.tokens or self.tokens
        self.finish_reason = piece.finish_reason or self.finish_reason

    def speed(self) -> str:
        """The wait for the first token is the time to read the prompt, so it is told apart."""
        wait, writing = self.first_at - self.asked_at, self.last_at - self.first_at
        rate = (self.tokens - 1) / writing if writing and self.tokens > 1 else self.tokens / wait
        count = "1 token" if self.tokens == 1 else f"{self.tokens} tokens"
        return f"{count}, {rate:.1f} tokens/s, the first after {wait:.2f} s."


class Session:
    def __init__(
        self, client: ChatClient, system: str | None, temperature: float | None, max_tokens: int | None
    ) -> None:
        self._client = client
        self._system = [{"role": "system", "content": system}] if system else []
        self._temperature = temperature
        self._max_tokens = max_tokens
        self._history: list[dict[str, str]] = []
        self._display = Display()
        self._is_interactive = sys.stdin.isatty()

    def run(self) -> int:
        """The exit status. A script cannot read an error, so there a failed reply makes it 1."""
        for file in (sys.stdin, sys.stdout):
            if isinstance(file, io.TextIOWrapper):
                file.reconfigure(errors="replace")
        if self._is_interactive:
            with suppress(ImportError):
                import_module("readline")  # gives `input` line editing
            self._display.note(f"Chatting with {self._client.model}. {_HELP}")
        failed = False
        while (line := self._read()) not in ("/exit", "/quit"):
            if line == "/clear":
                self._history.clear()
                self._display.note("The history is cleared.")
            elif re.fullmatch(r"/[a-z?]+", line):
                self._display.note(_HELP, dim=False)
            elif line:
                failed |= not self._exchange(line)
        return int(failed and not self._is_interactive)

    def _read(self) -> str:
        if not self._is_interactive:
            return (sys.stdin.readline() or "/exit").strip()
        try:
            if sys.stdout.isatty():
                return input("\n> ").strip()
            print("\n> ", end="", file=sys.stderr, flush=True)
            return input().strip()
        except KeyboardInterrupt:
            self._display.note("\n/exit or Ctrl-D ends the chat.")
            return ""
        except EOFError:
            self._display.note("")
            return "/exit"

    def _exchange(self, line: str) -> bool:
        """Whether it went without an error."""
        question, reply, succeeded = {"role": "user", "content": line}, _Reply(), True
        try:
            self._stream([*self._system, *self._history, question], reply, self._max_tokens)
            self._display.note(f"{self._ending(reply)}{reply.speed()}")
        except KeyboardInterrupt:
            self._display.note(f"Stopped. {reply.speed()}" if reply.first_at else "Stopped.")
        except ReplyError as error:
            succeeded = False
            way_out = "The context is full: shorten the message, or start afresh with /clear."
            self._display.note(f"Error: {error}", dim=False)
            self._display.note(way_out if error.is_context_full else "The chat so far is kept.", dim=False)
        # Whatever was shown is kept. A question without an answer is not, since turns must alternate.
        if reply.text:
            self._history += [question, {"role": "assistant", "content": reply.text}]
        return succeeded

    def _stream(self, messages: list[dict[str, str]], reply: _Reply, max_tokens: int | None) -> None:
        fields = {"messages": messages, "temperature": self._temperature, "max_tokens": max_tokens}
        try:
            with closing(self._client.reply(fields)) as pieces:
                for piece in pieces:
                    reply.add(piece)
                    self._display.thinking(piece.thinking)
                    self._display.answer(piece.text)
        except ReplyError as error:
            if not error.is_context_full or max_tokens is None or reply.first_at:
                raise
            self._stream(messages, reply, None)  # a shorter reply may still fit

    def _ending(self, reply: _Reply) -> str:
        if reply.finish_reason != "length":
            return ""
        if reply.tokens == self._max_tokens:
            return "Cut off by --max-tokens. "
        return "Cut off: the context is full, or the model's own limit is reached. "
