"""Runs any number of inputs on the engine, a few steps' worth at a time, so that batches take turns."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from xpu_llm.checkpoint.float_tensors import Floats
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.generation import check_open, queue_full
from xpu_llm.frontend.pooling.head import Finish
from xpu_llm.frontend.pooling.inputs import Input
from xpu_llm.ipc.messages import EngineOutput, EngineRequest
from xpu_llm.supervisor.supervisor import Supervisor

_STEPS_AHEAD = 3  # one runs, one is ready, and one is on its way
_READING_SECONDS = 0.02


class Watcher(Protocol):
    def ended(self, tokens: int, output: EngineOutput, submitted: float) -> None: ...

    def aborted(self, count: int) -> None: ...


class Batch:
    """Call `read_some` until `is_read`, and then `run`. So a faulty input is found before any work."""

    def __init__(
        self,
        engine: Supervisor,
        blank: EngineRequest,
        unread: Iterator[Input],
        shape: tuple[int, int],
        finish: Finish,
    ) -> None:
        self.inputs: list[Input] = []
        self.count, self._width = shape
        self._engine, self._blank, self._unread, self._finish = engine, blank, unread, finish
        self._open: dict[int, tuple[int, float]] = {}  # by input: its id, and when it was submitted
        self._submitted = 0
        self._arrived: list[tuple[int, EngineOutput]] = []
        self._has_news = asyncio.Event()

    @property
    def is_read(self) -> bool:
        return len(self.inputs) == self.count

    @property
    def prompt_tokens(self) -> int:
        return sum(len(one.token_ids) for one in self.inputs)

    def read_some(self) -> None:
        """Tokenizes for a moment, on any thread. Raises ApiError for an input that cannot be taken."""
        end = time.monotonic() + _READING_SECONDS
        for one in self._unread:
            self.inputs.append(one)
            if time.monotonic() > end:
                return

    async def run(self, watcher: Watcher, refuses_if_full: bool) -> Floats:
        """A row for each input."""
        check_open(self._engine)
        if refuses_if_full and not self._engine.requests.has_room_for([self._request(0)]):
            raise queue_full(self._engine)
        results = np.empty((self.count, self._width), np.float32)
        try:
            self._submit_more()
            while self._open:
                await self._has_news.wait()
                self._has_news.clear()
                arrived, self._arrived = self._arrived, []
                for index, output in arrived:
                    watcher.ended(len(self.inputs[index].token_ids), output, self._open.pop(index)[1])
                    if output.error is not None:
                        raise ApiError(output.error, status=503 if self._engine.refusal else 500)
                self._submit_more()  # first, so that the engine does not wait for the head
                for index, output in arrived:
                    results[index] = self._finish(np.frombuffer(output.pooled, np.float32))
        finally:
            watcher.aborted(len(self._open))
            while self._open:
                self._engine.requests.abort(self._open.popitem()[1][0])
        if not np.isfinite(results.sum()):
            raise ApiError("The model's results overflowed. Start it with --dtype float32.", status=500)
        return results

    def _submit_more(self) -> None:
        """It always has a place. Further ones leave half of the queue to other clients."""
        requests, now = self._engine.requests, time.monotonic()
        wanted = [self._request(index) for index in self._window()]
        if wanted:
            check_open(self._engine)  # a stopped engine would never answer
        spare = requests.free_places - max(1, requests.limits.max_queued_requests // 2)
        if not requests.has_room_for(2 * (taken := wanted[: max(0, spare)])):
            taken = []
        for request in taken or wanted[: not self._open]:
            index, self._submitted = self._submitted, self._submitted + 1
            self._open[index] = requests.add(request, partial(self._receive, index)), now

    def _window(self) -> Iterator[int]:
        """The inputs that should join those in the engine. However long they are, one waits there."""
        limits = self._engine.requests.limits
        count, tokens = len(self._open), sum(len(self.inputs[index].token_ids) for index in self._open)
        for index in range(self._submitted, self.count):
            steps = max(count / limits.sequences_per_step, tokens / limits.max_num_batched_tokens)
            if steps >= _STEPS_AHEAD and count > 1:
                return
            count, tokens = count + 1, tokens + len(self.inputs[index].token_ids)
            yield index

    def _request(self, index: int) -> EngineRequest:
        one = self.inputs[index]
        return replace(self._blank, prompt=one.token_ids, second_text=one.second_text)

    def _receive(self, index: int, output: EngineOutput) -> None:
        if output.finish_reason or output.error is not None:
            self._arrived.append((index, output))
            self._has_news.set()
