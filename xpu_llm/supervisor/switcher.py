"""Loads the models that requests wait for, first come first served, and unloads others to make room."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Literal

from xpu_llm.supervisor.supervisor import Supervisor

_WAITING_CHECK_SECONDS, _IDLE_CHECK_SECONDS = 0.02, 0.25
_REFUSING_SECONDS = 10  # after a failed load, so that a client's retries do not keep pushing others out

_log = logging.getLogger(__name__)


class SwitchedModel:
    """Its requests wait for it as they do during a restart."""

    def __init__(
        self, name: str, engine: Supervisor, idle_seconds: float | None, on_loaded: Callable[[], None]
    ) -> None:
        self.name, self.engine, self.on_loaded = name, engine, on_loaded
        self.state: Literal["unloaded", "loading", "loaded"] = "unloaded"
        self.used_at = 0.0
        self.leaves_from = 0.0  # while it has requests, so that it works at least as long as it loaded
        self.refuses_until = 0.0
        self.task: asyncio.Task[None] | None = None
        self._usual_seconds = self._idle_seconds = math.inf if idle_seconds is None else idle_seconds
        self._awaiting = 0  # callers of `load`

    @property
    def is_wanted(self) -> bool:
        return bool(self._awaiting or self.engine.requests)

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded for being idle. It may be infinite."""
        return self._idle_seconds - (0 if self.is_wanted else time.monotonic() - self.used_at)

    def keep_alive(self, seconds: float | None) -> None:
        """The idle time from now on, as each of Ollama's requests sets it. None is the usual one."""
        self._idle_seconds = self._usual_seconds if seconds is None else seconds

    async def load(self) -> None:
        """Returns when it is loaded, or when the engine has a refusal."""
        self._awaiting += 1
        try:
            while self.state != "loaded" and self.engine.refusal is None:
                await asyncio.sleep(_WAITING_CHECK_SECONDS)
        finally:
            self._awaiting, self.used_at = self._awaiting - 1, time.monotonic()


class Switcher:
    def __init__(self, models: Sequence[SwitchedModel], holds: Callable[[Collection[int]], bool]) -> None:
        """`holds` says whether the models of these indices fit together."""
        self.models, self._holds = models, holds
        self.refusal: str | None = None
        self._queue: list[SwitchedModel] = []
        self._woken = asyncio.Event()
        for model in models:
            model.engine.requests.on_added = self._woken.set

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            while True:
                self._woken.clear()
                await self._attend()
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        _WAITING_CHECK_SECONDS if self._queue else _IDLE_CHECK_SECONDS
                    ):
                        await self._woken.wait()
        finally:
            for model in self._present:
                assert model.task is not None
                model.task.cancel()

    def stop(self, reason: str) -> None:
        self.refusal = reason
        for model in self.models:
            model.engine.stop(reason)

    @property
    def _present(self) -> list[SwitchedModel]:
        return [model for model in self.models if model.task]

    async def _attend(self) -> None:
        for model in self.models:
            if model.is_wanted:
                model.used_at = time.monotonic()
            if model.task and (model.task.done() or (model.seconds_left <= 0 and not model.is_wanted)):
                await self._unload(model)
            if not model.task and time.monotonic() >= model.refuses_until:
                model.engine.refusal = self.refusal
        waiting = (model for model in (*self._queue, *self.models) if model.is_wanted and not model.task)
        self._queue = list(dict.fromkeys(waiting))
        leaving = self._in_the_way(self._queue[0]) if self._queue else []
        for model in self._present:
            is_due = model in leaving and model.state == "loaded" and time.monotonic() >= model.leaves_from
            model.engine.requests.hold(is_due)
            if model in leaving and (not model.is_wanted or (is_due and not model.engine.requests.submitted)):
                await self._unload(model)
        if self._queue and not any(model.task for model in leaving):
            self._load(self._queue.pop(0))

    def _in_the_way(self, wanted: SwitchedModel) -> list[SwitchedModel]:
        """The least recently used that must go. One that has been told to go stays the first choice."""

        def rank(model: SwitchedModel) -> tuple[bool, bool, float]:
            return model.is_wanted, not model.engine.requests.is_held, model.used_at

        staying = [wanted]
        for model in sorted(self._present, key=rank, reverse=True):
            if self._holds([self.models.index(other) for other in (*staying, model)]):
                staying.append(model)
        return [model for model in self._present if model not in staying]

    def _load(self, model: SwitchedModel) -> None:
        began = time.monotonic()

        def ready(description: str) -> None:
            if model.state == "loading":
                now = time.monotonic()
                model.state, model.leaves_from = "loaded", now + (now - began)
                _log.warning("Loaded %s in %.1f seconds (%s).", model.name, now - began, description)
                model.on_loaded()

        async def run() -> None:
            failure = await model.engine.run_on_demand(ready)
            _log.warning("%s cannot be loaded. %s", model.name, failure.reason)
            model.engine.stop(f"The model {model.name} cannot be loaded. {failure.reason}")
            model.refuses_until = time.monotonic() + _REFUSING_SECONDS
            self._woken.set()

        model.state, model.task = "loading", asyncio.create_task(run())

    async def _unload(self, model: SwitchedModel) -> None:
        assert model.task is not None
        model.state = "unloaded"
        model.task.cancel()
        await asyncio.wait([model.task])
        await model.engine.unload()
        model.task = None
        if not model.is_wanted:  # a request's idle time ends with the engine that it was for
            model.keep_alive(None)
        _log.warning("Unloaded %s.", model.name)
