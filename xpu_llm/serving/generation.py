"""Runs a request's choices on the engine."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, Protocol

from xpu_llm.engine.messages import Update
from xpu_llm.engine.supervisor import Supervisor
from xpu_llm.serving.choice import Choice, Delta
from xpu_llm.serving.errors import ApiError


class Meter(Protocol):
    """Follows one choice. Only its first end counts."""

    def advance(self, choice: Choice, delta: Delta) -> None: ...

    def end(self, reason: str) -> None: ...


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
        self._meters: list[Meter] = []

    def start(self, meter: Callable[[], Meter] | None = None) -> None:
        """Raises ApiError if the request cannot be taken now."""
        jobs = self._engine.jobs
        check_open(self._engine)
        if not jobs.has_room_for([choice.job for choice in self.choices]):
            raise queue_full(self._engine)
        self._meters = [meter() for _ in self.choices] if meter else []
        self._job_ids = [jobs.add(choice.job, partial(self._receive, choice)) for choice in self.choices]

    def close(self) -> None:
        """Ends whatever work is left."""
        for job_id in self._job_ids:
            self._engine.jobs.abort(job_id)
        for meter in self._meters:
            meter.end("abort")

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
            self._fail(choice, ApiError(update.error, status=503 if self._engine.refusal else 500))
            return
        try:
            if (delta := choice.apply(update)) is not None:
                self._generated += len(delta.generated_ids)
                self._deltas.put_nowait(delta)
                if self._meters:
                    self._meters[choice.index].advance(choice, delta)
        except Exception as error:  # must not reach the loop that serves the other requests
            self._fail(choice, ApiError(f"Decoding the reply failed: {error!r}", status=500))
        if choice.finished:
            self._engine.jobs.abort(update.request_id)

    def _fail(self, choice: Choice, error: ApiError) -> None:
        self._deltas.put_nowait(error)
        if self._meters:
            self._meters[choice.index].end("error")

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
