"""One reply of a request: turns the engine's outputs into parts and scored tokens."""

from array import array
from collections.abc import Sequence
from functools import cached_property

import msgspec

from xpu_llm.frontend.answer import Answer
from xpu_llm.frontend.chat.style import Reading
from xpu_llm.frontend.parsing.parts import Content, Part, merged
from xpu_llm.frontend.protocol.requests import GenerationRequest
from xpu_llm.frontend.text_stream import Detokenizer
from xpu_llm.frontend.tokenizer import Prompt, Tokenizer
from xpu_llm.ipc.messages import EngineOutput, EngineRequest, Token
from xpu_llm.scheduler.request import FinishReason

_MOST_SCORES = 256  # in one delta: as objects they take ten times the memory


class Delta(msgspec.Struct, array_like=True):
    """A piece of a reply, or all of it."""

    index: int
    parts: list[Part] = []
    tokens: list[tuple[Token, int]] = []  # those with scores, each with its offset in the text
    generated_ids: list[int] = []
    finish_reason: FinishReason | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Content))

    def extend(self, later: "Delta") -> None:
        self.parts = merged([*self.parts, *later.parts])
        self.tokens += later.tokens
        self.generated_ids += later.generated_ids
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(
        self,
        index: int,
        engine_request: EngineRequest,
        request: GenerationRequest,
        tokenizer: Tokenizer,
        reading: Reading,
        echoed: Prompt | None = None,
    ) -> None:
        self.index = index
        self.request = engine_request
        self.reused_tokens = 0
        self.queued_seconds = 0.0
        self.generated = 0
        self.finished = False
        self.scored_prompt: list[Token] = []  # from its second token on, unless they are echoed
        self._tokenizer, self._reading, self._echoed = tokenizer, reading, echoed
        self._skips_special_tokens = request.skip_special_tokens
        self._stops, self._includes_stop = request.stop, request.include_stop_str_in_output
        self._offsets: Sequence[int] | None = None  # of the echoed tokens, once the echo has begun
        self._length = self._echoed_tokens = 0

    @cached_property
    def answer(self) -> Answer:
        """Made when it is needed, like the detokenizer, so that a long queue holds none."""
        return Answer(self._reading, self._stops, self._includes_stop)

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        after = self.request.prompt if self._reading.continues else ()
        return Detokenizer(self._tokenizer.backend, self._skips_special_tokens, after)

    @property
    def stop_string(self) -> str | None:
        return self.answer.scanner.match

    @property
    def forced_tokens(self) -> Sequence[int]:
        """What must come next: the end of the thinking, if that has used its budget."""
        budget, end = self._reading.thinking_budget, self._reading.thinking_end
        if (
            budget is None
            or self.finished
            or not budget <= self.generated < self.request.max_tokens - len(end)
        ):
            return ()
        return end if self.answer.parser.is_thinking and self._detokenizer.is_at_a_character else ()

    def apply(self, output: EngineOutput) -> list[Delta]:
        self.reused_tokens = output.reused_tokens
        self.queued_seconds = self.queued_seconds or output.queued_seconds
        if self._echoed is None:
            self.scored_prompt += output.scored
        deltas = [] if self._echoed is None else self._echo(self._echoed, output.scored)
        if not (output.generated or output.finish_reason):
            return deltas
        delta = deltas.pop() if deltas else Delta(self.index)
        for token in output.generated:
            if not self.answer.has_ended:
                self._append(token, delta)
        if output.finish_reason or self.answer.has_ended:
            if not self.answer.has_ended:
                delta.parts += self.answer.push(self._detokenizer.flush(), True)
            delta.parts += self.answer.finish()
            delta.finish_reason = "stop" if self.answer.has_ended else output.finish_reason
            self.finished = True
        delta.parts = merged(delta.parts)
        return [*deltas, delta]

    def _append(self, token: Token, delta: Delta) -> None:
        delta.generated_ids.append(token.id)
        self.generated += 1
        if token.logprob is not None:
            delta.tokens.append((token, self._length))
        if self._includes_stop or token.id not in self.request.stop_tokens:
            text = self._detokenizer.push(token.id) + self._reading.markers.get(token.id, "")
            self._length += len(text)
            delta.parts += self.answer.push(text, may_stop=self.generated > self.request.min_tokens)

    def _echo(self, prompt: Prompt, scored: Sequence[Token]) -> list[Delta]:
        """The text comes with the first delta, and the scores as the engine sends them."""
        deltas: list[Delta] = []
        if self._offsets is None:
            text, self._offsets = self._text_of(prompt)
            self._length = len(text)
            deltas.append(Delta(self.index, [Content(text)]))
            scored = [Token(prompt.token_ids[0]), *scored] if self.request.scores_prompt else ()
        most = _MOST_SCORES // (1 + (self.request.top_logprobs or 0))
        for token in scored:
            if not deltas or len(deltas[-1].tokens) >= most:
                deltas.append(Delta(self.index))
            deltas[-1].tokens.append((token, self._offsets[self._echoed_tokens]))
            self._echoed_tokens += 1
        return deltas

    def _text_of(self, prompt: Prompt) -> tuple[str, Sequence[int]]:
        if prompt.text is not None:
            return prompt.text, prompt.offsets or ()
        detokenizer = Detokenizer(self._tokenizer.backend, skip_special_tokens=False)
        text, offsets = "", array("i")
        for token in prompt.token_ids:
            offsets.append(len(text))
            text += detokenizer.push(token)
        return text + detokenizer.flush(), offsets
