"""The JSON of replies, whole and in chunks, for the two OpenAI endpoints."""

import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from xpu_llm.frontend.backlog import Backlog
from xpu_llm.frontend.choice import Delta
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import Generation
from xpu_llm.frontend.parsing.parts import Arguments, Call, Content, Reasoning, merged
from xpu_llm.frontend.protocol.requests import GenerationRequest
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.ipc.messages import Token
from xpu_llm.serving.http.errors import error_body
from xpu_llm.serving.json_writing import Batches
from xpu_llm.serving.renderer import Json, Renderer, new_call_id

_Columns = dict[
    str, Callable[[list[tuple[Token, int]]], list[object]]
]  # each makes a list from scored tokens


class _ChoicesRenderer(Renderer):
    ending = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, request: GenerationRequest, generation: Generation) -> None:
        super().__init__(generation)
        self._tokenizer = model.tokenizer
        self._stream_options = request.stream_options
        self._returns_token_ids = request.return_token_ids
        self._has_logprobs = generation.choices[0].request.top_logprobs is not None
        self._calls: Counter[int] = Counter()  # so far, by choice
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model or model.names[0],
        }

    async def whole(self) -> Json:
        replies = await self.generation.whole()
        return self._envelope | {
            "object": self.whole_object,
            "choices": (self._whole_choice(index, deltas) for index, deltas in enumerate(replies)),
            "usage": self.generation.usage(sum(choice.generated for choice in self.generation.choices)),
        }

    async def chunks(self) -> AsyncGenerator[Json]:
        options = self._stream_options
        envelope = self._envelope | {"object": self.chunk_object}
        started: set[int] = set()
        generated = 0
        async with aclosing(self.generation.deltas()) as deltas:
            async for delta in deltas:
                first = delta.index not in started
                started.add(delta.index)
                generated += len(delta.generated_ids)
                chunk = envelope | {"choices": [self._chunk_choice(delta, first)]}
                if options.include_usage:
                    chunk["usage"] = (
                        self.generation.usage(generated) if options.continuous_usage_stats else None
                    )
                yield chunk
        if options.include_usage:
            yield envelope | {"choices": [], "usage": self.generation.usage(generated)}

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def _whole_choice(self, index: int, deltas: Backlog) -> Json:
        """Its scores are rendered only while they are sent, a delta at a time."""
        reply, parts = Delta(index), []
        for delta in deltas:
            parts += delta.parts
            reply.generated_ids += delta.generated_ids
            reply.finish_reason = delta.finish_reason
        reply.parts = merged(parts)
        columns = {
            name: Batches(map(column, (delta.tokens for delta in deltas)))
            for name, column in self._logprobs().items()
        }
        return self._choice(reply, self._whole_text(reply), columns, first=True)

    def _chunk_choice(self, delta: Delta, first: bool) -> Json:
        columns = self._logprobs() if self._has_logprobs else {}
        logprobs = {name: column(delta.tokens) for name, column in columns.items()}
        return self._choice(delta, self._chunk_text(delta, first), logprobs, first)

    def _choice(self, delta: Delta, text: Json, logprobs: Json | None, first: bool) -> Json:
        request = self.generation.choices[delta.index].request
        logprobs = logprobs if self._has_logprobs else None
        reason = (
            "tool_calls"
            if delta.finish_reason == "stop" and self._calls[delta.index]
            else delta.finish_reason
        )
        choice = {"index": delta.index, **text, "logprobs": logprobs, "finish_reason": reason}
        if self._returns_token_ids:
            choice |= {
                "token_ids": delta.generated_ids,
                "prompt_token_ids": list(request.prompt) if first else None,
            }
        return choice

    @abstractmethod
    def _whole_text(self, reply: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self) -> _Columns: ...


class CompletionRenderer(_ChoicesRenderer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, reply: Delta) -> Json:
        return {"text": reply.text}

    def _chunk_text(self, delta: Delta, first: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self) -> _Columns:
        text = self._tokenizer.token_text

        def top(token: Token) -> dict[str, float] | None:
            if token.logprob is None:  # nothing predicts a prompt's first token
                return None
            values: dict[str, float] = {}
            for id, logprob in (*token.top_logprobs, (token.id, token.logprob)):
                values.setdefault(text(id), logprob)
            return values

        return {
            "tokens": lambda tokens: [text(token.id) for token, _ in tokens],
            "token_logprobs": lambda tokens: [token.logprob for token, _ in tokens],
            "top_logprobs": lambda tokens: [top(token) for token, _ in tokens],
            "text_offset": lambda tokens: [offset for _, offset in tokens],
        }


class ChatRenderer(_ChoicesRenderer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_text(self, reply: Delta) -> Json:
        message = self._message(reply)
        for call in message.get("tool_calls", ()):
            del call["index"]
        empty = None if "tool_calls" in message else ""
        return {"message": {"role": "assistant", "content": empty, "refusal": None} | message}

    def _chunk_text(self, delta: Delta, first: bool) -> Json:
        message = self._message(delta) or {"content": ""}
        return {"delta": {"role": "assistant"} | message if first else message}

    def _message(self, delta: Delta) -> Json:
        message: Json = {}
        calls: dict[int, Json] = {}
        for part in merged(delta.parts):
            index = self._calls[delta.index]
            match part:
                case Content(text):
                    message["content"] = message.get("content", "") + text
                case Reasoning(text):  # clients read one name or the other
                    message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + text
                case Call(name):
                    self._calls[delta.index] += 1
                    function = {"name": name, "arguments": ""}
                    calls[index] = {"id": new_call_id(), "type": "function", "function": function}
                case Arguments(text):
                    call = calls.setdefault(index - 1, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        if calls:
            message["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        return message

    def _logprobs(self) -> _Columns:
        def entry(id: int, logprob: float | None) -> Json:
            data = self._tokenizer.token_bytes(id)
            return {"token": self._tokenizer.token_text(id), "logprob": logprob, "bytes": list(data)}

        return {
            "content": lambda tokens: [
                entry(token.id, token.logprob)
                | {"top_logprobs": [entry(*pair) for pair in token.top_logprobs]}
                for token, _ in tokens
            ]
        }
