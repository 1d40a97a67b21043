"""Keeps the engine running under the open requests, and gives up only when it will not start."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from xpu_llm.base.errors import InputError, UserError
from xpu_llm.ipc.messages import Counts, Failed, Loading, Mishap, Ready, Stats, Step, Vocabulary, WorkerConfig
from xpu_llm.supervisor.executor import Executor, Status
from xpu_llm.supervisor.open_requests import OpenRequests
from xpu_llm.supervisor.rank_group import RankGroup

# Before each try at a restart. Memory or a disk that has gone may come back.
_PAUSES_SECONDS = (0, 1, 2, 4)
_MISHAPS_TO_LEARN = 2  # after so many of one kind, a start avoids their cause
_LOADING = "The model is loading."

_log = logging.getLogger(__name__)


class Supervisor:
    """For a model that stays loaded, call `start` and `run`. For another, `run_on_demand` and `unload`."""

    def __init__(
        self,
        executor: Executor,
        configs: Sequence[WorkerConfig],
        next_configs: Callable[[], Sequence[WorkerConfig]],
        step_timeout: float,
    ) -> None:
        """`next_configs` plans a restart, and raises UserError if it cannot."""
        self.requests = OpenRequests(configs[0].limits)
        # Why no request may be added. During a restart they may: they wait with the others.
        self.refusal: str | None = None
        self._on_gpu = configs[0].gpu_use is not None
        self._executor = executor
        self._distrusts_collectives = False
        self._mishaps: Counter[tuple[int, Mishap]] = Counter()  # with the rank
        self._next_configs = next_configs
        self._step_timeout = step_timeout
        self._first_configs = configs
        self._group: RankGroup | None = None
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
        return self._group is not None and self._group.has_unsent

    @property
    def unhealthy(self) -> str | None:
        """Why a request would not be worked on now."""
        return self.refusal or self._restarting or (self._group.trouble if self._group else None)

    def start(self) -> None:
        """The ranks load while the server prepares itself."""
        self.refusal, self._group = (
            _LOADING,
            RankGroup(self._executor, self._first_configs, self._step_timeout),
        )

    async def run(self, on_loading: Callable[[float], None], on_ready: Callable[[str], None]) -> Failed:
        """Returns when recovery is impossible, after telling every open request why."""

        def started(description: str) -> None:
            if self.refusal is _LOADING:
                self.refusal = None
                on_ready(description)

        try:
            assert self._group is not None
            failure = await self._attend(self._group, on_loading, started)
            # On a GPU, the next start avoids a kernel that has ended this one.
            if self._group.is_ready or (self._on_gpu and failure.exit_status == UserError.exit_status):
                failure = await self._restart_until_it_fails(failure, started)
        except Exception as error:
            failure = _own_fault(error)
        self.stop(failure.reason)
        return failure

    async def run_on_demand(self, on_ready: Callable[[str], None]) -> Failed:
        """Loads the model under the requests that wait. Returns when it cannot be loaded or restarted."""
        try:
            failure, was_ready = await self._start_again(on_ready)
            if was_ready or failure.exit_status != InputError.exit_status:
                failure = await self._restart_until_it_fails(failure, on_ready)
        except Exception as error:
            failure = _own_fault(error)
        return failure

    async def unload(self) -> None:
        """Once `run_on_demand` has ended. Open requests wait for the next one."""
        self.requests.engine_unloaded()
        self._earlier_counts, self._reported, self._restarting = self.stats.counts, Stats(), None
        await asyncio.to_thread(self.close)
        self._group = None

    def stop(self, reason: str) -> None:
        """Ends every open request with an error, and takes no more."""
        self.refusal = reason
        self.requests.fail_all(reason)

    def close(self) -> None:
        self._kill()
        self._executor.close()

    def _kill(self) -> None:
        if self._group is not None:
            self._group.kill()

    @property
    def _statuses(self) -> Sequence[Status]:
        return self._group.statuses if self._group else [Status()]

    @property
    def _last_mishaps(self) -> dict[int, Mishap]:
        return self._group.mishaps if self._group else {}

    async def _restart_until_it_fails(self, failure: Failed, on_ready: Callable[[str], None]) -> Failed:
        while True:
            cause, detected = failure.reason, time.monotonic()
            self._restarting = f"The engine is restarting. {cause}"
            _log.warning("%s Restarting it, with %d open requests.", cause, len(self.requests))
            self.restarts += 1
            self._earlier_counts, self._reported = self.stats.counts, Stats()
            self.requests.engine_lost(failure, self._statuses[0].newest_request)
            self._has_learnt()
            tries = 0
            while tries < len(_PAUSES_SECONDS):
                await asyncio.to_thread(self._kill)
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
        found = self._last_mishaps.items()
        self._mishaps.update(found)
        return any(self._mishaps[pair] <= _MISHAPS_TO_LEARN for pair in found)

    async def _restart(self, detected: float, on_ready: Callable[[str], None]) -> tuple[Failed, bool]:
        def started(description: str) -> None:
            self._restarting = None
            _log.warning("The engine is back after %.1f seconds.", time.monotonic() - detected)
            on_ready(description)

        return await self._start_again(started)

    async def _start_again(self, on_ready: Callable[[str], None]) -> tuple[Failed, bool]:
        """How the new process ended, and whether it had become ready."""
        try:
            self._group = group = RankGroup(self._executor, await self._planned_again(), self._step_timeout)
        except UserError as error:
            return Failed(str(error), error.exit_status), False
        except OSError as error:
            return Failed(f"The engine process could not be started: {error}.", UserError.exit_status), False
        return await self._attend(group, lambda share: None, on_ready), group.is_ready

    async def _planned_again(self) -> Sequence[WorkerConfig]:
        # The ranks store that verdict too, but a read-only home must not keep the server from starting.
        if not self._distrusts_collectives and any(status.checks_collectives for status in self._statuses):
            _log.warning(
                "Warning: the engine ended while it checked the GPUs' collectives, so they are not used."
            )
            self._distrusts_collectives = True
        return [
            replace(
                config,
                collectives="gloo" if self._distrusts_collectives else config.collectives,
                mishap=self._last_mishaps.get(config.rank),
            )
            for config in await asyncio.to_thread(self._next_configs)
        ]

    async def _attend(
        self, group: RankGroup, on_loading: Callable[[float], None], on_ready: Callable[[str], None]
    ) -> Failed:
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


def _own_fault(error: Exception) -> Failed:
    """It must not leave the streams waiting."""
    _log.exception("Supervising the engine failed")
    return Failed(f"Supervising the engine failed: {error!r}", UserError.exit_status)
