"""Feeds a generation into a response. The whole reply is what its stream ends with."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation
from xpu_llm.frontend.parsing.parts import Reasoning
from xpu_llm.serving.renderer import Json, Renderer
from xpu_llm.serving.responses.events import ResponseEvents


class ResponsesRenderer(Renderer):
    names_events = True
    ending = b""

    def __init__(self, generation: Generation, events: ResponseEvents) -> None:
        super().__init__(generation)
        self._events = events

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + self._events.held_bytes

    async def whole(self) -> Json:
        async for _ in self.chunks():
            pass
        return self._events.response()

    async def chunks(self) -> AsyncGenerator[Json]:
        for event in self._events.begin():
            yield event
        tokens, reasoning_tokens, is_cut_off = 0, 0, False
        async with aclosing(self.generation.deltas()) as deltas:
            async for delta in deltas:
                tokens += len(delta.generated_ids)
                is_cut_off = delta.finish_reason == "length"
                for part in delta.parts:
                    if isinstance(part, Reasoning):  # it comes first, so all tokens so far were for it
                        reasoning_tokens = tokens
                    for event in self._events.add(part):
                        yield event
        for event in self._events.end(self._usage(tokens, reasoning_tokens), is_cut_off):
            yield event

    def error_chunks(self, error: ApiError) -> list[Json]:
        return self._events.fail(error)

    def _usage(self, tokens: int, reasoning_tokens: int) -> Json:
        usage = self.generation.usage(tokens)
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }


class RefusalRenderer(ResponsesRenderer):
    """A stream that fails at once, with a generation that has no choices."""

    def __init__(self, generation: Generation, events: ResponseEvents, error: ApiError) -> None:
        super().__init__(generation, events)
        self._error = error

    async def chunks(self) -> AsyncGenerator[Json]:
        for event in self._events.begin():
            yield event
        raise self._error
