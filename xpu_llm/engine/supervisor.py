"""Keeps an engine process running under the open jobs, and gives up only when it will not start."""

import asyncio
import logging
import time
from collections.abc import Callable

from xpu_llm.engine.messages import Failed, Loading, Ready, Setup, Step
from xpu_llm.engine.open_jobs import OpenJobs
from xpu_llm.engine.process import EngineProcess
from xpu_llm.spec.errors import UserError

# Before each try at a restart. Memory or a disk that has gone may come back.
_PAUSES_SECONDS = (0, 1, 2, 4)
_LOADING = "The model is loading."

_log = logging.getLogger(__name__)


class Supervisor:
    """Starts the first process at once, so that it loads while the server prepares itself."""

    def __init__(self, setup: Setup, next_setup: Callable[[], Setup], step_timeout: float) -> None:
        """`next_setup` plans a restart, and raises UserError if it cannot."""
        self.jobs = OpenJobs(setup.limits)
        # Why no job may be added. During a restart they may: they wait with the others.
        self.refusal: str | None = _LOADING
        self._on_card = setup.card_use is not None
        self._next_setup = next_setup
        self._step_timeout = step_timeout
        self._process = EngineProcess(setup, step_timeout)
        self._restarting: str | None = None

    @property
    def unhealthy(self) -> str | None:
        """Why a job would not be worked on now."""
        return self.refusal or self._restarting or self._process.trouble

    async def run(self, on_loading: Callable[[float], None], on_ready: Callable[[str], None]) -> Failed:
        """Returns when recovery is impossible, after telling every open job why."""

        def started(description: str) -> None:
            if self.refusal is _LOADING:
                self.refusal = None
                on_ready(description)

        try:
            failure = await self._attend(on_loading, started)
            # On a card, the next start avoids a kernel that has ended this one.
            if self._process.is_ready or (self._on_card and failure.exit_status == UserError.exit_status):
                failure = await self._restart_until_it_fails(failure, started)
        except Exception as error:  # a fault of our own must not leave the streams waiting
            _log.exception("Supervising the engine failed")
            failure = Failed(f"Supervising the engine failed: {error!r}", UserError.exit_status)
        self.stop(failure.reason)
        return failure

    def stop(self, reason: str) -> None:
        """Ends every open job with an error, and takes no more."""
        self.refusal = reason
        self.jobs.fail_all(reason)

    def close(self) -> None:
        self._process.kill()

    async def _restart_until_it_fails(self, failure: Failed, on_ready: Callable[[str], None]) -> Failed:
        while True:
            cause, detected = failure.reason, time.monotonic()
            self._restarting = f"The engine is restarting. {cause}"
            _log.warning("%s Restarting it, with %d open requests.", cause, len(self.jobs))
            self.jobs.engine_lost(failure, self._process.vitals.newest_request.value)
            for pause in _PAUSES_SECONDS:
                await asyncio.to_thread(self._process.kill)
                await asyncio.sleep(pause)
                failure, served = await self._restart(detected, on_ready)
                if served:
                    break
                self._restarting = f"The engine is restarting, and the last try failed. {failure.reason}"
                _log.warning("The restart failed. %s", failure.reason)
            else:
                tries = len(_PAUSES_SECONDS)
                reason = f"{cause} Then {tries} restarts failed, the last one thus: {failure.reason}"
                return Failed(reason, failure.exit_status)

    async def _restart(self, detected: float, on_ready: Callable[[str], None]) -> tuple[Failed, bool]:
        """How the new process ended, and whether it had become ready."""

        def started(description: str) -> None:
            self._restarting = None
            _log.warning("The engine is back after %.1f seconds.", time.monotonic() - detected)
            on_ready(description)

        try:
            self._process = EngineProcess(await asyncio.to_thread(self._next_setup), self._step_timeout)
        except UserError as error:
            return Failed(str(error), error.exit_status), False
        except OSError as error:
            return Failed(f"The engine process could not be started: {error}.", UserError.exit_status), False
        return await self._attend(lambda share: None, started), self._process.is_ready

    async def _attend(self, on_loading: Callable[[float], None], on_ready: Callable[[str], None]) -> Failed:
        process = self._process

        def receive(message: Loading | Ready | Step) -> None:
            match message:
                case Step():
                    for update in message.updates:
                        self.jobs.deliver(update)
                case Loading():
                    on_loading(message.share)
                case Ready():
                    self.jobs.engine_ready(process.send, process.limits)
                    on_ready(message.description)

        return await process.run(receive)
