"""Runs a request's choices on the engine."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Protocol

from xpu_llm.frontend.backlog import Backlog, scored_bytes
from xpu_llm.frontend.choice import Choice, Delta
from xpu_llm.frontend.errors import ApiError, as_api_error
from xpu_llm.frontend.images.tiles import SharedTiles
from xpu_llm.frontend.structured_output.grammars import check_replies
from xpu_llm.ipc.messages import EngineOutput, Token
from xpu_llm.supervisor.supervisor import Supervisor

_PARENTS = count()


class Meter(Protocol):
    """Follows one choice. Only its first end counts."""

    def advance(self, choice: Choice, delta: Delta) -> None: ...

    def end(self, reason: str) -> None: ...


class ReplyMemory(Protocol):
    """Counts what waits for the client, and may end the reply."""

    fail: Callable[[ApiError], None] | None

    def add_unsent(self, size: int) -> None: ...


@dataclass(frozen=True)
class Oversight:
    """What a server adds to a request, since it has other clients."""

    meter: Callable[[], Meter]
    account: ReplyMemory
    run_slowly: Callable[[Callable[[], None]], Awaitable[None]]


def check_open(engine: Supervisor) -> None:
    if engine.refusal is not None:
        raise ApiError(engine.refusal, status=503)


def queue_full(engine: Supervisor) -> ApiError:
    limits = engine.requests.limits
    message = (
        f"The queue is full: beside {limits.max_num_seqs} running requests it holds "
        f"{limits.max_queued_requests}, with {limits.queued_tokens} prompt tokens in all. "
        "Try again later, or start the server with a higher --max-queued-requests."
    )
    return ApiError(message, status=429, code="queue_full")


class Generation:
    """The choices of one request. Read them with either `deltas` or `whole`."""

    def __init__(
        self,
        engine: Supervisor,
        choices: list[Choice],
        choices_per_prompt: int,
        held_bytes: int = 0,
        tiles: SharedTiles | None = None,
    ) -> None:
        """`held_bytes`: what the choices hold beyond their place in the queue."""
        self.choices = choices
        self.held_bytes = held_bytes
        self.tiles = tiles
        self._engine = engine
        self._first_choices = choices[::choices_per_prompt]
        self._oversight: Oversight | None = None
        self._meters: dict[int, Meter] = {}  # these two by choice
        self._request_ids: dict[int, int] = {}
        self._submitted = self._finished = 0
        self._backlog = Backlog(self._count_unsent)
        self._whole: list[Backlog] = []  # by choice, in place of the one above
        self._checks: list[asyncio.Task[None]] = []
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    @property
    def scored_prompts_bytes(self) -> int:
        requests = (choice.request for choice in self.choices if choice.request.scores_prompt)
        return sum(scored_bytes(len(request.prompt), request.top_logprobs or 0) for request in requests)

    def start(self, oversight: Oversight | None = None) -> None:
        """Raises ApiError if the request cannot be taken now."""
        check_open(self._engine)
        first = self.choices[:1] if oversight else self.choices
        if not self._engine.requests.has_room_for([choice.request for choice in first]):
            raise queue_full(self._engine)
        if self.tiles:
            self.tiles.decode_here()
        self._oversight = oversight
        if oversight:
            oversight.account.fail = self._give_up
            parent = next(_PARENTS) if len(self.choices) > 1 else None
            for choice in self.choices:
                choice.request.parent = parent
        self._submit_more()

    def close(self) -> None:
        """Ends whatever work is left."""
        self._submitted = len(self.choices)
        while self._request_ids:
            self._engine.requests.abort(self._request_ids.popitem()[1])
        for meter in self._meters.values():
            meter.end("abort")
        for check in self._checks:
            check.cancel()
        if self.tiles:
            self.tiles.drop()

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Raises ApiError if a choice fails."""
        while self._backlog or self._finished < len(self.choices) or self._error:
            if self._backlog:
                yield self._backlog.popleft()
            else:
                await self._news()

    async def whole(self) -> list[Backlog]:
        """Each choice's deltas. Raises ApiError if one fails."""
        self._whole = [Backlog(self._count_unsent) for _ in self.choices]
        while self._backlog:
            self._deliver(self._backlog.popleft(), is_new=False)
        while self._finished < len(self.choices) or self._error:
            await self._news()
        return self._whole

    def summary(self) -> str:
        usage = self.usage(sum(choice.generated for choice in self.choices))
        return f"{usage['prompt_tokens']} tokens in, {usage['completion_tokens']} out."

    async def _news(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None  # or its traceback would refer back to this
            raise error
        self._has_news.clear()
        await self._has_news.wait()

    def _submit_more(self) -> None:
        """Under oversight, further choices stay out of the queue, whose places are for other clients."""
        requests = self._engine.requests
        while self._submitted < len(self.choices):
            choice = self.choices[self._submitted]
            if self.tiles and len(self._request_ids) >= self.tiles.copies:
                return
            if self._oversight:
                if self._request_ids and len(requests) >= requests.limits.max_num_seqs:
                    return
                self._meters[choice.index] = self._oversight.meter()
            self._submitted += 1
            self._request_ids[choice.index] = requests.add(choice.request, partial(self._receive, choice))
        if self.tiles and not self._request_ids:  # the client may take long to read the reply
            self.tiles.drop()

    def _receive(self, choice: Choice, output: EngineOutput) -> None:
        """Runs as the output arrives, so that a stop string ends the work even if the client is slow."""
        if output.error is not None:
            return self._fail(ApiError(output.error, status=503 if self._engine.refusal else 500), choice)
        try:
            self._apply(choice, output)
            if (forced := choice.forced_tokens) and choice.index in self._request_ids:
                self._engine.requests.extend(output.request_id, forced)
                tokens = [Token(id, None if choice.request.top_logprobs is None else 0.0) for id in forced]
                self._apply(choice, EngineOutput(output.request_id, (), tokens, output.reused_tokens))
        except Exception as error:  # must not reach the loop that serves the other requests
            return self._fail(ApiError(f"Decoding the reply failed: {error!r}", status=500), choice)
        if choice.finished and self._request_ids.pop(choice.index, None) is not None:
            self._engine.requests.abort(output.request_id)
        self._submit_more()

    def _apply(self, choice: Choice, output: EngineOutput) -> None:
        for delta in choice.apply(output):
            if (meter := self._meters.get(choice.index)) and (delta.generated_ids or delta.finish_reason):
                meter.advance(choice, delta)
            if (
                delta.finish_reason
                and self._oversight
                and (pairs := choice.answer.unchecked(delta.finish_reason))
            ):
                checking = self._oversight.run_slowly
                self._checks.append(asyncio.create_task(self._deliver_if_valid(delta, checking, pairs)))
            elif choice.index in self._request_ids:
                self._deliver(delta)

    async def _deliver_if_valid(
        self, delta: Delta, run: Callable[[Callable[[], None]], Awaitable[None]], pairs: Sequence[Any]
    ) -> None:
        try:
            await run(partial(check_replies, pairs))
        except Exception as error:
            self._fail(as_api_error(error))
        else:
            self._deliver(delta)

    def _deliver(self, delta: Delta, is_new: bool = True) -> None:
        self._finished += is_new and delta.finish_reason is not None
        if self._whole:
            self._whole[delta.index].merge(delta)
        else:
            self._backlog.append(delta)
        if not self._whole or delta.finish_reason:
            self._has_news.set()

    def _count_unsent(self, size: int) -> None:
        if self._oversight:
            self._oversight.account.add_unsent(size)

    def _fail(self, error: ApiError, choice: Choice | None = None) -> None:
        if choice and (meter := self._meters.get(choice.index)):
            meter.end("error")
        self._error = self._error or error
        self.close()
        self._has_news.set()

    def _give_up(self, error: ApiError) -> None:
        self._fail(error)
        for backlog in (self._backlog, *self._whole):
            backlog.clear()

    def usage(self, completion_tokens: int) -> dict[str, Any]:
        prompt_tokens = sum(len(choice.request.prompt) for choice in self._first_choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.reused_tokens for choice in self._first_choices)
            },
        }
