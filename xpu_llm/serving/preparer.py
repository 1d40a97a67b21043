"""The one thread on which requests are prepared: a long prompt stalls no stream, and memory is bounded."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from xpu_llm.frontend.pacing import ATTEMPT, Attempt, Interrupted

_Result = TypeVar("_Result")
_SMALL, _LARGE, _SLOW = range(3)  # in which order work gets the thread


class Preparer:
    """Within a rank, the oldest and the newest take turns, so that a crowd does not hold up a newcomer."""

    def __init__(self) -> None:
        self._queues: list[deque[tuple[Future[Any], Callable[[], Any]]]] = [deque(), deque(), deque()]
        self._changed = threading.Condition()
        self._end = 0  # of a queue, where the next is taken
        threading.Thread(target=self._work, name="preparing", daemon=True).start()

    async def run(self, work: Callable[[], _Result], is_small: bool) -> _Result:
        """Work that proves slow is interrupted, and repeated when no quick work waits."""
        with suppress(Interrupted):
            return await self._in_turn(work, _SMALL if is_small else _LARGE)
        return await self.run_slowly(work)

    async def run_slowly(self, work: Callable[[], _Result]) -> _Result:
        return await self._in_turn(work, _SLOW)

    async def _in_turn(self, work: Callable[[], _Result], rank: int) -> _Result:
        attempt, context = Attempt(is_hurried=rank != _SLOW), contextvars.Context()
        context.run(ATTEMPT.set, attempt)
        entry = Future[_Result](), partial(context.run, work)
        with self._changed:
            self._queues[rank].append(entry)
            self._changed.notify()
        try:
            return await asyncio.wrap_future(entry[0])
        finally:
            attempt.abandoned.set()
            with self._changed, suppress(ValueError):
                self._queues[rank].remove(entry)
            del entry  # its exception refers to this frame

    def _work(self) -> None:
        while True:
            _fulfil(*self._next())

    def _next(self) -> tuple[Future[Any], Callable[[], Any]]:
        with self._changed:
            self._changed.wait_for(lambda: any(self._queues))
            queue, self._end = next(filter(None, self._queues)), -1 - self._end
            return queue.popleft() if self._end else queue.pop()


def _fulfil(future: Future[_Result], work: Callable[[], _Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # as above
