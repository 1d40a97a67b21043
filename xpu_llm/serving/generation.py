"""Checks a request against the model, and runs its choices on the engine."""

import asyncio
from array import array
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from xpu_llm.engine.messages import Job, Update
from xpu_llm.engine.supervisor import Supervisor
from xpu_llm.serving.choice import Choice, Delta
from xpu_llm.serving.defaults import GenerationDefaults
from xpu_llm.serving.errors import ApiError, context_exceeded
from xpu_llm.serving.protocol import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    SamplingFields,
)
from xpu_llm.serving.tokenizer import Prompt, Tokenizer
from xpu_llm.spec.devices import Card
from xpu_llm.spec.run import Sampling

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


def check_open(engine: Supervisor) -> None:
    if engine.refusal is not None:
        raise ApiError(engine.refusal, status=503)


def queue_full(engine: Supervisor) -> ApiError:
    limits = engine.jobs.limits
    message = (
        f"The queue is full: beside {limits.max_num_seqs} running requests it holds "
        f"{limits.max_queued_requests}, with {limits.queued_tokens} prompt tokens in all. "
        "Try again later, or start the server with a higher --max-queued-requests."
    )
    return ApiError(message, status=429, code="queue_full")


class Generation:
    """The choices of one HTTP request."""

    def __init__(self, engine: Supervisor, choices: list[Choice], choices_per_prompt: int) -> None:
        self.choices = choices
        self._engine = engine
        self._first_choices = choices[::choices_per_prompt]
        self._deltas: asyncio.Queue[Delta | ApiError] = asyncio.Queue()
        self._job_ids: list[int] = []
        self._generated = 0

    def start(self) -> None:
        """Raises ApiError if the request cannot be taken now."""
        jobs = self._engine.jobs
        check_open(self._engine)
        if not jobs.has_room_for([choice.job for choice in self.choices]):
            raise queue_full(self._engine)
        self._job_ids = [jobs.add(choice.job, partial(self._receive, choice)) for choice in self.choices]

    def close(self) -> None:
        """Ends whatever work is left."""
        for job_id in self._job_ids:
            self._engine.jobs.abort(job_id)

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Raises ApiError if a choice fails."""
        unfinished = len(self.choices)
        while unfinished:
            if isinstance(delta := await self._deltas.get(), ApiError):
                raise delta
            unfinished -= delta.finish_reason is not None
            yield delta

    def summary(self) -> str:
        usage = self.usage(self._generated)
        return f"{usage['prompt_tokens']} tokens in, {usage['completion_tokens']} out."

    def _receive(self, choice: Choice, update: Update) -> None:
        """Runs as the update arrives, so that a stop string ends the work even if the client is slow."""
        if update.error is not None:
            self._deltas.put_nowait(ApiError(update.error, status=503 if self._engine.refusal else 500))
            return
        try:
            if (delta := choice.apply(update)) is not None:
                self._generated += len(delta.generated_ids)
                self._deltas.put_nowait(delta)
        except Exception as error:  # must not reach the loop that serves the other requests
            self._deltas.put_nowait(ApiError(f"Decoding the reply failed: {error!r}", status=500))
        if choice.finished:
            self._engine.jobs.abort(update.request_id)

    def usage(self, completion_tokens: int) -> dict[str, Any]:
        prompt_tokens = sum(len(choice.job.prompt) for choice in self._first_choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.reused_tokens for choice in self._first_choices)
            },
        }


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    vocab_size: int
    weight_bytes_per_token: int
    kv_bytes_per_token: int
    card: Card | None
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    engine: Supervisor
    seeds: Random  # for requests that bring none

    @property
    def context(self) -> int:
        """A restart with less memory may shorten it."""
        return self.engine.jobs.limits.max_model_len

    def completion(self, request: CompletionRequest) -> Generation:
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise ApiError(f"Prompts times n must be at most {MAX_CHOICES}.", param="prompt")
        choices: list[Choice] = []
        for given in request.prompt:
            if isinstance(given, str):
                prompt = self.tokenizer.encode(given, request.add_special_tokens, self.context)
            else:
                prompt = Prompt(given)
            max_tokens = self._max_tokens(prompt, request.max_tokens, _COMPLETION_TOKENS, "prompt")
            for job in self._jobs(request, prompt, max_tokens, request.logprobs):
                job.scores_prompt = request.echo and request.logprobs is not None
                choices.append(
                    Choice(
                        len(choices),
                        prompt,
                        job,
                        request,
                        self.tokenizer,
                        continues_prompt=True,
                        echo=request.echo,
                    )
                )
        return Generation(self.engine, choices, request.n)

    def chat(self, request: ChatRequest) -> Generation:
        messages = [message.for_template() for message in request.messages]
        prompt = self.tokenizer.encode_chat(messages, request.add_generation_prompt, self.context)
        asked = request.max_completion_tokens or request.max_tokens
        max_tokens = self._max_tokens(prompt, asked, self.defaults.max_tokens or self.context, "messages")
        jobs = self._jobs(request, prompt, max_tokens, request.top_logprobs if request.logprobs else None)
        choices = [
            Choice(index, prompt, job, request, self.tokenizer, continues_prompt=False, echo=False)
            for index, job in enumerate(jobs)
        ]
        return Generation(self.engine, choices, request.n)

    def continuation(self, request: CompletionRequest, prompt: Prompt, scores_prompt: bool) -> Generation:
        """For a caller in this process: the text is the reply's alone, and may fill the context."""
        max_tokens = self._max_tokens(prompt, request.max_tokens, self.context, "prompt")
        jobs = self._jobs(request, prompt, max_tokens, request.logprobs)
        jobs[0].scores_prompt = scores_prompt
        choices = [
            Choice(index, prompt, job, request, self.tokenizer, continues_prompt=True, echo=False)
            for index, job in enumerate(jobs)
        ]
        return Generation(self.engine, choices, request.n)

    def _max_tokens(self, prompt: Prompt, asked: int | None, default: int, param: str) -> int:
        length = len(prompt.token_ids)
        if length == 0:
            raise ApiError("The prompt is empty.", param=param)
        if asked is None and length >= self.context:
            raise context_exceeded(
                self.context, f"the prompt has {length} tokens, which leaves none to reply", param
            )
        if asked is not None and length + asked > self.context:
            detail = (
                f"you requested {length + asked} tokens ({length} in the {param}, {asked} in the completion)"
            )
            raise context_exceeded(self.context, detail, param)
        return min(default, self.context - length) if asked is None else asked

    def _jobs(
        self, request: GenerationRequest, prompt: Prompt, max_tokens: int, alternatives: int | None
    ) -> list[Job]:
        for param, tokens in (("prompt", prompt.token_ids), ("stop_token_ids", request.stop_token_ids)):
            if (
                stray := next((token for token in tokens if not 0 <= token < self.vocab_size), None)
            ) is not None:
                raise ApiError(
                    f"Token id {stray} is outside the vocabulary, 0 to {self.vocab_size - 1}.", param=param
                )
        stop_tokens = frozenset(request.stop_token_ids)
        if not request.ignore_eos:
            stop_tokens |= self.defaults.end_tokens | {t for t in [self.tokenizer.end_token] if t is not None}
        given = request.model_dump(include=set(SamplingFields.model_fields), exclude_unset=True)
        settings = self.defaults.sampling | given
        settings["top_k"] = max(settings["top_k"], 0)
        seed = self.seeds.getrandbits(64) if request.seed is None else request.seed
        samplings = (Sampling(**settings, seed=(seed + index) % (1 << 64)) for index in range(request.n))
        token_ids = array("i", prompt.token_ids)  # a tenth of a list's size, which counts in a long queue
        return [Job(token_ids, max_tokens, sampling, stop_tokens, alternatives) for sampling in samplings]
