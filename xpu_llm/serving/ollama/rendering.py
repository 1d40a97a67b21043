"""A generation as Ollama's JSON: an object on each line, or one that has them all joined."""

import json
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing

from xpu_llm.frontend.choice import Delta
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation
from xpu_llm.frontend.parsing.parts import Arguments, Call, Content, Reasoning
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.serving.http.errors import OLLAMA_PREFIX, error_body
from xpu_llm.serving.json_writing import Batches
from xpu_llm.serving.ollama.stopwatch import Stopwatch, timestamp
from xpu_llm.serving.renderer import Json, Renderer, json_line, new_call_id

_Piece = Content | Reasoning | Json  # the last is a whole call


class Lines:
    """The objects of /api/chat, or else of /api/generate."""

    def __init__(self, model_name: str, is_chat: bool) -> None:
        self._model_name, self._is_chat = model_name, is_chat

    def line(self, pieces: Sequence[_Piece] = (), done_reason: str | None = None) -> Json:
        content = "".join(piece.text for piece in pieces if isinstance(piece, Content))
        thinking = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))
        calls = [piece for piece in pieces if isinstance(piece, dict)]
        more = {key: value for key, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        said: Json = {"response": content, **more}
        if self._is_chat:
            said = {"message": {"role": "assistant", "content": content, **more}}
        ending = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
        return {"model": self._model_name, "created_at": timestamp(), **said, **ending}


class OllamaRenderer(Renderer):
    stream_type = b"application/x-ndjson"

    def __init__(
        self, generation: Generation, lines: Lines, tokenizer: Tokenizer, stopwatch: Stopwatch
    ) -> None:
        super().__init__(generation)
        self._lines, self._tokenizer, self._stopwatch = lines, tokenizer, stopwatch
        self._calls = 0
        self._open_call: Call | None = None
        self._arguments = ""
        self._done_reason = "stop"

    def framed(self, chunk: Json) -> bytes:
        return json_line(chunk) + b"\n"

    def filler(self) -> bytes:
        """A line without text, since clients parse even a blank line as JSON."""
        return self.framed(self._lines.line())

    async def whole(self) -> Json:
        (deltas,) = await self.generation.whole()
        reply = self._last_line([piece for delta in deltas for piece in self._pieces(delta)])
        if self.generation.choices[0].request.top_logprobs is not None:
            reply["logprobs"] = Batches(map(self._logprobs, deltas))
        return reply

    async def chunks(self) -> AsyncGenerator[Json]:
        async with aclosing(self.generation.deltas()) as deltas:
            async for delta in deltas:
                if (pieces := list(self._pieces(delta))) or delta.tokens:
                    scores = {"logprobs": self._logprobs(delta)} if delta.tokens else {}
                    yield self._lines.line(pieces) | scores
        yield self._last_line([])  # many clients read no text from it

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error_body(error, OLLAMA_PREFIX)]

    def _last_line(self, pieces: Sequence[_Piece]) -> Json:
        figures = self._stopwatch.of_reply(self.generation.choices[0])
        return self._lines.line(pieces, self._done_reason) | figures

    def _pieces(self, delta: Delta) -> Iterable[_Piece]:
        """A call's arguments are an object here, so it is held back until it has ended."""
        for part in delta.parts:
            if isinstance(part, Arguments):
                self._arguments += part.text
                continue
            yield from self._end_call(is_cut_off=False)
            if isinstance(part, Call):
                self._open_call = part
            else:
                yield part
        if delta.finish_reason:
            self._done_reason = delta.finish_reason
            yield from self._end_call(is_cut_off=delta.finish_reason == "length")

    def _end_call(self, is_cut_off: bool) -> list[_Piece]:
        """Half a call must not be run, so it becomes text."""
        call, text, self._open_call, self._arguments = self._open_call, self._arguments, None, ""
        if call is None:
            return []
        try:
            arguments = json.loads(text if text or is_cut_off else "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return [Content(f"{call.name}({text}")]
        function = {"index": self._calls, "name": call.name, "arguments": arguments}
        self._calls += 1
        return [{"id": new_call_id(), "function": function}]

    def _logprobs(self, delta: Delta) -> list[Json]:
        def entry(id: int, logprob: float | None) -> Json:
            data = self._tokenizer.token_bytes(id)
            return {"token": self._tokenizer.token_text(id), "logprob": logprob, "bytes": list(data)}

        return [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top_logprobs]}
            for token, _ in delta.tokens
        ]
