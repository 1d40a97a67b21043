"""One reply of a request: turns the engine's updates into text and scored tokens."""

from array import array
from dataclasses import dataclass, field

from xpu_llm.engine.messages import Job, Token, Update
from xpu_llm.scheduler.request import FinishReason
from xpu_llm.serving.chat_style import Reading
from xpu_llm.serving.parsing.parts import Call, Part
from xpu_llm.serving.protocol import GenerationRequest
from xpu_llm.serving.text_stream import Detokenizer, StopScanner
from xpu_llm.serving.tokenizer import Prompt, Tokenizer


@dataclass
class Delta:
    """A piece of a reply, or all of it."""

    index: int
    text: str = ""
    tokens: list[tuple[Token, int]] = field(default_factory=list)  # each with its offset in the text
    generated_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    parts: list[Part] = field(default_factory=list)  # of a chat's text

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.parts += later.parts
        self.generated_ids += later.generated_ids
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        job: Job,
        request: GenerationRequest,
        tokenizer: Tokenizer,
        *,
        echo: bool = False,
        reading: Reading | None = None,
    ) -> None:
        """A chat's reply has a `reading`. Any other continues its prompt."""
        self.index = index
        self.job = job
        self.reused_tokens = 0
        self.queued_seconds = 0.0
        self.finished = False
        self._tokenizer = tokenizer
        after = () if reading else prompt.token_ids
        self._detokenizer = Detokenizer(tokenizer.backend, request.skip_special_tokens, after)
        self._scanner = StopScanner(request.stop)
        self._unechoed = Prompt(job.prompt, prompt.text, array("i", prompt.offsets or ())) if echo else None
        self.scored_prompt = [Token(prompt.token_ids[0])]
        self._length = self._generated = self._calls = 0
        self._parser = reading.parser() if reading else None
        self._markers = reading.markers if reading else {}
        self._one_call = reading is not None and reading.one_call

    @property
    def stop_string(self) -> str | None:
        return self._scanner.match

    def apply(self, update: Update) -> Delta | None:
        self.reused_tokens = update.reused_tokens
        self.queued_seconds = self.queued_seconds or update.queued_seconds
        self.scored_prompt += update.scored
        if not (update.generated or update.finish_reason):
            return None
        delta = Delta(self.index, finish_reason=update.finish_reason)
        if self._unechoed is not None:
            self._echo(self._unechoed, delta)
            self._unechoed = None
        for token in update.generated:
            self._append(token, delta)
            if self._scanner.stopped:
                break
        else:
            if update.finish_reason:
                delta.text += self._scanner.push(self._detokenizer.flush()) + self._scanner.flush()
        if self._scanner.stopped:
            delta.finish_reason = "stop"
        self._take_apart(delta)
        self.finished = delta.finish_reason is not None
        return delta

    def _append(self, token: Token, delta: Delta) -> None:
        delta.generated_ids.append(token.id)
        self._generated += 1
        if token.logprob is not None:
            delta.tokens.append((token, self._length))
        if token.id not in self.job.stop_tokens:
            text = self._detokenizer.push(token.id) + self._markers.get(token.id, "")
            self._length += len(text)
            delta.text += self._scanner.push(text, may_stop=self._generated > self.job.min_tokens)

    def _take_apart(self, delta: Delta) -> None:
        if self._parser is None:
            return
        for part in [*self._parser.push(delta.text), *(self._parser.finish() if delta.finish_reason else ())]:
            self._calls += isinstance(part, Call)
            if self._one_call and self._calls > 1:
                delta.finish_reason = "stop"
                return
            delta.parts.append(part)

    def _echo(self, prompt: Prompt, delta: Delta) -> None:
        text, offsets = prompt.text, list(prompt.offsets or ())
        if text is None:
            text = ""
            detokenizer = Detokenizer(self._tokenizer.backend, skip_special_tokens=False)
            for token in prompt.token_ids:
                offsets.append(len(text))
                text += detokenizer.push(token)
            text += detokenizer.flush()
        delta.text, self._length = text, len(text)
        if self.job.scores_prompt:
            delta.tokens += zip(self.scored_prompt, offsets, strict=True)
