"""What every protocol's replies have in common."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation

Json = dict[str, Any]


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class Renderer(ABC):
    names_events = False  # each chunk's "type" is also its event's name
    ending = b""  # after the last event

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @property
    def held_bytes(self) -> int:
        """Beyond a request's place in the queue."""
        return self.generation.held_bytes

    @abstractmethod
    async def whole(self) -> Json:
        """For `json_pieces`."""

    @abstractmethod
    def chunks(self) -> AsyncGenerator[Json]: ...

    @abstractmethod
    def error_chunks(self, error: ApiError) -> list[Json]:
        """With which a stream ends that cannot go on."""
