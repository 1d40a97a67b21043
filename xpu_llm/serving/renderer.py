"""What every protocol's replies have in common."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation
from xpu_llm.serving.json_writing import json_bytes

Json = dict[str, Any]


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def json_line(chunk: Json) -> bytes:
    line = json_bytes(chunk)
    for separator in "\x85\u2028\u2029":  # some clients split lines at these too
        line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return line


class Renderer(ABC):
    stream_type = b"text/event-stream; charset=utf-8"
    names_events = False  # each chunk's "type" is also its event's name
    ending = b""  # after the last event

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @property
    def held_bytes(self) -> int:
        """Beyond a request's place in the queue."""
        return self.generation.held_bytes

    def framed(self, chunk: Json) -> bytes:
        name = f"event: {chunk['type']}\n".encode() if self.names_events else b""
        return name + b"data: " + json_line(chunk) + b"\n\n"

    def filler(self) -> bytes:
        """Keeps a waiting stream alive. It is blank lines, since some clients parse a comment as JSON."""
        return b"\n\n"

    @abstractmethod
    async def whole(self) -> Json:
        """For `json_pieces`."""

    @abstractmethod
    def chunks(self) -> AsyncGenerator[Json]: ...

    @abstractmethod
    def error_chunks(self, error: ApiError) -> list[Json]:
        """With which a stream ends that cannot go on."""
