"""Keeps the engine running under the open jobs, and gives up only when it will not start."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from xpu_llm.base.errors import UserError
from xpu_llm.ipc.messages import Counts, Failed, Loading, Ready, Setup, Stats, Step, Vocabulary
from xpu_llm.platforms.host import held_bytes
from xpu_llm.supervisor.executor import Executor
from xpu_llm.supervisor.open_requests import OpenJobs
from xpu_llm.supervisor.rank_group import RankGroup

# Before each try at a restart. Memory or a disk that has gone may come back.
_PAUSES_SECONDS = (0, 1, 2, 4)
_LOADING = "The model is loading."

_log = logging.getLogger(__name__)


class Supervisor:
    """Starts the ranks at once, so that they load while the server prepares itself."""

    def __init__(
        self,
        executor: Executor,
        setups: Sequence[Setup],
        next_setups: Callable[[], Sequence[Setup]],
        step_timeout: float,
    ) -> None:
        """`next_setups` plans a restart, and raises UserError if it cannot."""
        self.jobs = OpenJobs(setups[0].limits)
        # Why no job may be added. During a restart they may: they wait with the others.
        self.refusal: str | None = _LOADING
        self._on_card = setups[0].card_use is not None
        self._executor = executor
        self._distrusts_links = False
        self._next_setups = next_setups
        self._step_timeout = step_timeout
        self._group = RankGroup(executor, setups, step_timeout)
        self._restarting: str | None = None
        self.vocabulary: Vocabulary | None = None  # set it before `run`, or grammars fail
        self.restarts = 0  # how often the engine was lost and had to start again
        self._reported = Stats()  # by the present engine
        self._earlier_counts = Counts()

    @property
    def stats(self) -> Stats:
        """A job that no engine has taken up counts as waiting."""
        running = min(self._reported.running, len(self.jobs))
        counts = self._earlier_counts + self._reported.counts
        return replace(self._reported, running=running, waiting=len(self.jobs) - running, counts=counts)

    def measured_bytes(self) -> int:
        """Of the host's memory, as the plan counts it. It takes some milliseconds, so call it on a thread."""
        return held_bytes(os.getpid())

    @property
    def unhealthy(self) -> str | None:
        """Why a job would not be worked on now."""
        return self.refusal or self._restarting or self._group.trouble

    async def run(self, on_loading: Callable[[float], None], on_ready: Callable[[str], None]) -> Failed:
        """Returns when recovery is impossible, after telling every open job why."""

        def started(description: str) -> None:
            if self.refusal is _LOADING:
                self.refusal = None
                on_ready(description)

        try:
            failure = await self._attend(on_loading, started)
            # On a card, the next start avoids a kernel that has ended this one.
            if self._group.is_ready or (self._on_card and failure.exit_status == UserError.exit_status):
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
        self._group.kill()
        self._executor.close()

    async def _restart_until_it_fails(self, failure: Failed, on_ready: Callable[[str], None]) -> Failed:
        while True:
            cause, detected = failure.reason, time.monotonic()
            self._restarting = f"The engine is restarting. {cause}"
            _log.warning("%s Restarting it, with %d open requests.", cause, len(self.jobs))
            self.restarts += 1
            self._earlier_counts, self._reported = self.stats.counts, Stats()
            self.jobs.engine_lost(failure, self._group.statuses[0].newest_request)
            for pause in _PAUSES_SECONDS:
                await asyncio.to_thread(self._group.kill)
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
            self._group = RankGroup(self._executor, await self._planned_again(), self._step_timeout)
        except UserError as error:
            return Failed(str(error), error.exit_status), False
        except OSError as error:
            return Failed(f"The engine process could not be started: {error}.", UserError.exit_status), False
        return await self._attend(lambda share: None, started), self._group.is_ready

    async def _planned_again(self) -> Sequence[Setup]:
        if not self._distrusts_links and any(status.checks_links for status in self._group.statuses):
            _log.warning(
                "Warning: the engine ended while it checked the cards' collectives, so they are not used."
            )
            self._distrusts_links = True
        setups = await asyncio.to_thread(self._next_setups)
        return (
            [replace(setup, links_through_host=True) for setup in setups] if self._distrusts_links else setups
        )

    async def _attend(self, on_loading: Callable[[float], None], on_ready: Callable[[str], None]) -> Failed:
        group = self._group

        def receive(message: Loading | Ready | Step) -> None:
            match message:
                case Step():
                    self._reported = message.stats
                    for update in message.updates:
                        self.jobs.deliver(update)
                case Loading():
                    on_loading(message.share)
                case Ready():
                    if self.vocabulary is not None:
                        group.send(self.vocabulary)
                    self.jobs.engine_ready(group.send, group.limits)
                    on_ready(message.description)

        return await group.run(receive)
