"""The JSON of replies, whole and in chunks, for the two OpenAI endpoints."""

import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from xpu_llm.serving.choice import Delta
from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.generation import Generation
from xpu_llm.serving.parsing.parts import Arguments, Call, Content, Reasoning, merged
from xpu_llm.serving.protocol import GenerationRequest
from xpu_llm.serving.renderer import Json, Renderer, new_call_id
from xpu_llm.serving.served_model import ServedModel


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
        self._calls: Counter[int] = Counter()  # so far, by choice
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model or model.names[0],
        }

    async def whole(self) -> Json:
        replies = [Delta(choice.index) for choice in self.generation.choices]
        async with aclosing(self.generation.deltas()) as deltas:
            async for delta in deltas:
                replies[delta.index].extend(delta)
        return self._envelope | {
            "object": self.whole_object,
            "choices": [self._choice(reply, self._whole_text(reply), first=True) for reply in replies],
            "usage": self.generation.usage(sum(len(reply.generated_ids) for reply in replies)),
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
                chunk = envelope | {"choices": [self._choice(delta, self._chunk_text(delta, first), first)]}
                if options.include_usage:
                    chunk["usage"] = (
                        self.generation.usage(generated) if options.continuous_usage_stats else None
                    )
                yield chunk
        if options.include_usage:
            yield envelope | {"choices": [], "usage": self.generation.usage(generated)}

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def _choice(self, delta: Delta, text: Json, first: bool) -> Json:
        job = self.generation.choices[delta.index].job
        logprobs = None if job.alternatives is None else self._logprobs(delta)
        reason = (
            "tool_calls"
            if delta.finish_reason == "stop" and self._calls[delta.index]
            else delta.finish_reason
        )
        choice = {"index": delta.index, **text, "logprobs": logprobs, "finish_reason": reason}
        if self._returns_token_ids:
            choice |= {
                "token_ids": delta.generated_ids,
                "prompt_token_ids": list(job.prompt) if first else None,
            }
        return choice

    @abstractmethod
    def _whole_text(self, reply: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionRenderer(_ChoicesRenderer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, reply: Delta) -> Json:
        return {"text": reply.text}

    def _chunk_text(self, delta: Delta, first: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        text = self._tokenizer.token_text
        top: list[dict[str, float] | None] = []
        for token, _ in delta.tokens:
            if token.logprob is None:  # nothing predicts a prompt's first token
                top.append(None)
                continue
            values: dict[str, float] = {}
            for id, logprob in (*token.alternatives, (token.id, token.logprob)):
                values.setdefault(text(id), logprob)
            top.append(values)
        return {
            "tokens": [text(token.id) for token, _ in delta.tokens],
            "token_logprobs": [token.logprob for token, _ in delta.tokens],
            "top_logprobs": top,
            "text_offset": [offset for _, offset in delta.tokens],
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

    def _logprobs(self, delta: Delta) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            data = self._tokenizer.token_bytes(id)
            return {"token": self._tokenizer.token_text(id), "logprob": logprob, "bytes": list(data)}

        return {
            "content": [
                entry(token.id, token.logprob)
                | {"top_logprobs": [entry(*pair) for pair in token.alternatives]}
                for token, _ in delta.tokens
            ]
        }
