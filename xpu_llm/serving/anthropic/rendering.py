"""A generation as a message, whole or in events. The whole is what the events add up to."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import from_json

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation
from xpu_llm.frontend.parsing.parts import Arguments, Call, Content, Part, Reasoning
from xpu_llm.serving.http.errors import error_body
from xpu_llm.serving.renderer import Json, Renderer, new_call_id

PATH = "/v1/messages"

# Nothing checks it here, but clients drop thinking that has none.
_SIGNATURE = "unsigned"
_BLOCK_TYPES = {Content: "text", Reasoning: "thinking", Call: "tool_use", Arguments: "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class _Block:
    def __init__(self, index: int, first: Part) -> None:
        self.type = _BLOCK_TYPES[type(first)]
        self._index = index
        self._call = {"id": new_call_id(), "name": first.name} if isinstance(first, Call) else {}
        self._text = ""

    def json(self) -> Json:
        if self.type == "tool_use":
            return {"type": "tool_use", **self._call, "input": _input(self._text)}
        signature = {"signature": _SIGNATURE if self._text else ""} if self.type == "thinking" else {}
        return {"type": self.type, self.type: self._text, **signature}

    def open(self) -> Json:
        return self._event("start", content_block=self.json())

    def extend(self, text: str) -> Json:
        self._text += text
        kind, key = _DELTAS[self.type]
        return self._event("delta", delta={"type": kind, key: text})

    def close(self) -> list[Json]:
        signed = self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        return [signed, self._event("stop")] if self.type == "thinking" else [self._event("stop")]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"content_block_{kind}", "index": self._index, **fields}


class MessagesRenderer(Renderer):
    names_events = True
    ending = b""

    def __init__(self, generation: Generation, model_name: str, max_tokens: int | None) -> None:
        super().__init__(generation)
        self._envelope = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }
        self._max_tokens = max_tokens
        self._blocks: list[_Block] = []
        self._tokens = 0
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    async def whole(self) -> Json:
        async for _ in self.chunks():
            pass
        return self._message()

    async def chunks(self) -> AsyncGenerator[Json]:
        has_begun, is_cut_off = False, False
        async with aclosing(self.generation.deltas()) as deltas:
            async for delta in deltas:
                if not has_begun:  # only now is it known how much of the prompt was reused
                    has_begun = True
                    yield {"type": "message_start", "message": self._message()}
                self._tokens += len(delta.generated_ids)
                is_cut_off = delta.finish_reason == "length"
                for part in delta.parts:
                    for event in self._add(part):
                        yield event
        # Callers read content[0] without looking.
        for event in ([] if self._blocks else self._open(Content(""))) + self._blocks[-1].close():
            yield event
        stop_string = self.generation.choices[0].stop_string
        self._stop = {"stop_reason": self._stop_reason(is_cut_off), "stop_sequence": stop_string}
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error_body(error, PATH)]

    def _add(self, part: Part) -> list[Json]:
        if isinstance(part, Call):
            return self._open(part)
        goes_on = self._blocks and self._blocks[-1].type == _BLOCK_TYPES[type(part)]
        return [*([] if goes_on else self._open(part)), self._blocks[-1].extend(part.text)]

    def _open(self, first: Part) -> list[Json]:
        closing = self._blocks[-1].close() if self._blocks else []
        self._blocks.append(_Block(len(self._blocks), first))
        return [*closing, self._blocks[-1].open()]

    def _stop_reason(self, is_cut_off: bool) -> str:
        if is_cut_off:
            is_early = self._tokens < (self._max_tokens or 0)
            return "model_context_window_exceeded" if is_early else "max_tokens"
        if self.generation.choices[0].stop_string is not None:
            return "stop_sequence"
        return "tool_use" if any(block.type == "tool_use" for block in self._blocks) else "end_turn"

    def _message(self) -> Json:
        content = [block.json() for block in self._blocks]
        return self._envelope | self._stop | {"content": content, "usage": self._usage()}

    def _usage(self) -> Json:
        usage = self.generation.usage(self._tokens)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,  # unlike OpenAI's count
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self._tokens,
        }


def _input(arguments: str) -> Json:
    """Arguments that were cut off are read as Anthropic's client reads them from a stream."""
    try:
        value = from_json(arguments.encode(errors="replace"), allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
