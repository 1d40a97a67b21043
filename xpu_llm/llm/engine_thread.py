"""The supervisor on a thread of its own, since the caller's may have an event loop, as a notebook's does."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, TypeVar

from xpu_llm.base.errors import InputError, RefusedError, UserError
from xpu_llm.frontend.pooling.model import PoolingModel
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.launch.frontend import served_model
from xpu_llm.launch.pooling import pooling_model
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.launch.start import CheckedPlan, start_engine

_Result = TypeVar("_Result")
_ERRORS = {kind.exit_status: kind for kind in (InputError, RefusedError)}
_CLOSED = "This LLM has been closed."


async def _until(left: Future[None], work: Coroutine[Any, Any, _Result]) -> _Result:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()

    def cancel(_: object) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            if task is not None:
                loop.call_soon_threadsafe(task.cancel)

    left.add_done_callback(cancel)
    return await work


class EngineThread:
    def __init__(self, args: EngineArgs, checked: CheckedPlan, on_loading: Callable[[float], None]) -> None:
        self.ready: Future[tuple[ServedModel, PoolingModel | None]] = Future()
        self._owner = os.getpid()
        self._closing: Future[None] = Future()
        self._admission = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(
            target=self._run, args=(args, checked, on_loading), name="xpu-llm", daemon=True
        )
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """An interrupt cancels the work, and leaves the engine usable."""
        left: Future[None] = Future()  # made first, since an interrupt may come before the other is returned
        try:
            with self._admission:
                if self._closing.done() or self._loop is None or os.getpid() != self._owner:
                    work.close()
                    raise UserError(
                        _CLOSED if os.getpid() == self._owner else "An LLM cannot be used after a fork."
                    )
                future = asyncio.run_coroutine_threadsafe(_until(left, work), self._loop)
            return future.result()
        finally:
            left.cancel()

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._admission:
            if not self._closing.done():
                self._closing.set_result(None)
        # A download cannot be interrupted, and the collector may call this on the thread itself.
        if self._loop is not None and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, args: EngineArgs, checked: CheckedPlan, on_loading: Callable[[float], None]) -> None:
        try:
            with closing(start_engine(args, checked)) as engine:
                model = served_model(args, checked.plan, engine)
                asyncio.run(self._supervise(model, pooling_model(args, checked.plan, model), on_loading))
        except Exception as error:
            if self.ready.done():
                raise
            self.ready.set_exception(error)

    async def _supervise(
        self, model: ServedModel, pooling: PoolingModel | None, on_loading: Callable[[float], None]
    ) -> None:
        self._loop, closed = asyncio.get_running_loop(), asyncio.wrap_future(self._closing)
        running = asyncio.create_task(
            model.engine.run(on_loading, lambda description: self.ready.set_result((model, pooling)))
        )
        either: list[asyncio.Future[Any]] = [running, closed]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if running.done() and not self.ready.done():
            failure = running.result()
            raise _ERRORS.get(failure.exit_status, UserError)(failure.reason)
        await closed  # after a failure, calls are still answered, with its cause
        running.cancel()
        model.engine.stop(_CLOSED)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)
