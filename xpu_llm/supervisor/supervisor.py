"""Keeps the engine running under the open requests, and gives up only when it will not start."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from xpu_llm.base.errors import UserError
from xpu_llm.ipc.messages import Counts, Failed, Loading, Mishap, Ready, Stats, Step, Vocabulary, WorkerConfig
from xpu_llm.platforms.host import held_bytes
from xpu_llm.supervisor.executor import Executor
from xpu_llm.supervisor.open_requests import OpenRequests
from xpu_llm.supervisor.rank_group import RankGroup

# Before each try at a restart. Memory or a disk that has gone may come back.
_PAUSES_SECONDS = (0, 1, 2, 4)
_MISHAPS_TO_LEARN = 2  # after so many of one kind, a start avoids their cause
_LOADING = "The model is loading."

_log = logging.getLogger(__name__)


class Supervisor:
    """Starts the ranks at once, so that they load while the server prepares itself."""

    def __init__(
        self,
        executor: Executor,
        configs: Sequence[WorkerConfig],
        next_configs: Callable[[], Sequence[WorkerConfig]],
        step_timeout: float,
    ) -> None:
        """`next_setups` plans a restart, and raises UserError if it cannot."""
        self.requests = OpenRequests(configs[0].limits)
        # Why no request may be added. During a restart they may: they wait with the others.
        self.refusal: str | None = _LOADING
        self._on_gpu = configs[0].gpu_use is not None
        self._executor = executor
        self._distrusts_collectives = False
        self._mishaps: Counter[tuple[int, Mishap]] = Counter()  # with the rank
        self._next_configs = next_configs
        self._step_timeout = step_timeout
        self._group = RankGroup(executor, configs, step_timeout)
        self._restarting: str | None = None
        self.vocabulary: Vocabulary | None = None  # set it before `run`, or grammars fail
        self.restarts = 0  # how often the engine was lost and had to start again
        self._reported = Stats()  # by the present engine
        self._earlier_counts = Counts()

    @property
    def stats(self) -> Stats:
        """A request that no engine has taken up counts as waiting."""
        running = min(self._reported.running, len(self.requests))
        counts = self._earlier_counts + self._reported.counts
        return replace(self._reported, running=running, waiting=len(self.requests) - running, counts=counts)

    @property
    def has_unsent(self) -> bool:
        """Whether messages still wait for the engine to read them."""
        return self._group.has_unsent

    def measured_bytes(self) -> int:
        """Of the host's memory, as the plan counts it. It takes some milliseconds, so call it on a thread."""
        return held_bytes(os.getpid())

    @property
    def unhealthy(self) -> str | None:
        """Why a request would not be worked on now."""
        return self.refusal or self._restarting or self._group.trouble

    async def run(self, on_loading: Callable[[float], None], on_ready: Callable[[str], None]) -> Failed:
        """Returns when recovery is impossible, after telling every open request why."""

        def started(description: str) -> None:
            if self.refusal is _LOADING:
                self.refusal = None
                on_ready(description)

        try:
            failure = await self._attend(on_loading, started)
            # On a GPU, the next start avoids a kernel that has ended this one.
            if self._group.is_ready or (self._on_gpu and failure.exit_status == UserError.exit_status):
                failure = await self._restart_until_it_fails(failure, started)
        except Exception as error:  # a fault of our own must not leave the streams waiting
            _log.exception("Supervising the engine failed")
            failure = Failed(f"Supervising the engine failed: {error!r}", UserError.exit_status)
        self.stop(failure.reason)
        return failure

    def stop(self, reason: str) -> None:
        """Ends every open request with an error, and takes no more."""
        self.refusal = reason
        self.requests.fail_all(reason)

    def close(self) -> None:
        self._group.kill()
        self._executor.close()

    async def _restart_until_it_fails(self, failure: Failed, on_ready: Callable[[str], None]) -> Failed:
        while True:
            cause, detected = failure.reason, time.monotonic()
            self._restarting = f"The engine is restarting. {cause}"
            _log.warning("%s Restarting it, with %d open requests.", cause, len(self.requests))
            self.restarts += 1
            self._earlier_counts, self._reported = self.stats.counts, Stats()
            self.requests.engine_lost(failure, self._group.statuses[0].newest_request)
            self._has_learnt()
            tries = 0
            while tries < len(_PAUSES_SECONDS):
                await asyncio.to_thread(self._group.kill)
                await asyncio.sleep(_PAUSES_SECONDS[tries])
                failure, served = await self._restart(detected, on_ready)
                if served:
                    break
                self._restarting = f"The engine is restarting, and the last try failed. {failure.reason}"
                _log.warning("The restart failed. %s", failure.reason)
                tries += not self._has_learnt()
            else:
                reason = f"{cause} Then {tries} restarts failed, the last one thus: {failure.reason}"
                return Failed(reason, failure.exit_status)

    def _has_learnt(self) -> bool:
        """Whether the last start found a kernel to avoid. Several may be bad, so that is no lost try."""
        found = self._group.mishaps.items()
        self._mishaps.update(found)
        return any(self._mishaps[pair] <= _MISHAPS_TO_LEARN for pair in found)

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

    async def _planned_again(self) -> Sequence[WorkerConfig]:
        # The ranks store that verdict too, but a read-only home must not keep the server from starting.
        if not self._distrusts_collectives and any(
            status.checks_collectives for status in self._group.statuses
        ):
            _log.warning(
                "Warning: the engine ended while it checked the GPUs' collectives, so they are not used."
            )
            self._distrusts_collectives = True
        return [
            replace(
                config,
                collectives="gloo" if self._distrusts_collectives else config.collectives,
                mishap=self._group.mishaps.get(config.rank),
            )
            for config in await asyncio.to_thread(self._next_configs)
        ]

    async def _attend(self, on_loading: Callable[[float], None], on_ready: Callable[[str], None]) -> Failed:
        group = self._group

        def receive(message: Loading | Ready | Step) -> None:
            match message:
                case Step():
                    self._reported = message.stats
                    for output in message.outputs:
                        self.requests.deliver(output)
                case Loading():
                    on_loading(message.share)
                case Ready():
                    if self.vocabulary is not None:
                        group.send(self.vocabulary)
                    self.requests.engine_ready(group.send, group.limits)
                    on_ready(message.description)

        return await group.run(receive)
