"""One start of the engine's ranks, seen from the server: their messages, and why they failed."""

import asyncio
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from xpu_llm.ipc.messages import (
    Failed,
    FromEngine,
    Listening,
    Loading,
    Mishap,
    Ping,
    Ready,
    Step,
    ToEngine,
    WorkerConfig,
    frame,
)
from xpu_llm.supervisor import verdicts
from xpu_llm.supervisor.executor import Executor, Rank, Status

_CHECK_SECONDS = 0.25
_START_GRACE_SECONDS = 30  # importing torch from a cold disk shows no progress
_COMPILER_GRACE_SECONDS = 300  # nor does building one kernel
_EXIT_CHECKS, _EXIT_CHECK_SECONDS = 500, 0.02
_CAUSE_SECONDS = 3  # for the rank whose end another has noticed first


class RankGroup:
    """It fails as a whole. Rank 0 schedules, and speaks for all."""

    def __init__(self, executor: Executor, configs: Sequence[WorkerConfig], step_timeout: float) -> None:
        self.limits = configs[0].limits
        self.is_ready = False
        self.trouble: str | None = None  # a sign of failure, before the verdict
        self.statuses: Sequence[Status] = [Status()] * len(configs)  # the latest
        self.mishaps: dict[int, Mishap] = {}  # by rank, once it has failed
        self._step_timeout = step_timeout
        self._has_stalled = False
        self._ranks: list[Rank] = []
        try:
            self._ranks += map(executor.start, configs)
        except BaseException:
            self.kill()
            raise

    async def run(self, on_message: Callable[[Loading | Ready | Step], None]) -> Failed:
        """Returns when a rank has failed, with the cause."""
        await asyncio.gather(*(rank.open() for rank in self._ranks))
        readers = (self._read(index, on_message) for index in range(len(self._ranks)))
        tasks = [asyncio.create_task(work) for work in (*readers, self._watch())]
        try:
            failure = await self._first_cause(tasks)
            self.mishaps = verdicts.mishaps(self.statuses, failure, self._has_stalled)
            return failure
        finally:
            for task in tasks:
                task.cancel()
            for rank in self._ranks:
                rank.hang_up()

    def send(self, message: ToEngine) -> None:
        self._ranks[0].send(frame(message))

    @property
    def has_unsent(self) -> bool:
        return self._ranks[0].has_unsent

    def kill(self) -> None:
        for rank in self._ranks:
            rank.kill()

    async def _first_cause(self, tasks: Sequence[asyncio.Task[Failed]]) -> Failed:
        """When a rank ends, the others lose their links to it, and may be quicker to say so."""
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        while done and pending and all(task.result().is_consequence for task in done):
            done, pending = await asyncio.wait(
                pending, timeout=_CAUSE_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        await self._look()
        failure = min(
            (task.result() for task in tasks if task.done()), key=lambda found: found.is_consequence
        )
        gone = [index for index, status in enumerate(self.statuses) if status.is_unreachable]
        return self._death(gone[0]) if failure.is_consequence and gone else failure

    async def _read(self, index: int, on_message: Callable[[Loading | Ready | Step], None]) -> Failed:
        decoder: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)
        while True:
            try:
                message = decoder.decode(await self._ranks[index].receive())
            except ConnectionError:
                self.trouble = "The engine process has ended."
                return await self._await_death(index)
            if isinstance(message, Failed):
                self.trouble = message.reason
                name = verdicts.name_of(self._ranks, index)
                return replace(message, reason=f"On {name}: {message.reason}") if "rank" in name else message
            if isinstance(message, Listening):
                for rank in self._ranks[1:]:
                    rank.send(frame(message))
            elif index == 0:
                self.is_ready |= isinstance(message, Ready)
                on_message(message)

    async def _watch(self) -> Failed:
        """A rank that waits for another makes no progress of its own, so only the group's counts."""
        interval = min(_CHECK_SECONDS, self._step_timeout / 8)
        seen, silence, ended = None, 0.0, None
        while silence < (patience := self._patience_seconds()):
            await asyncio.sleep(interval)
            # Its own children may hold the socket open. One interval late, so its last words are read.
            if ended is not None:
                return self._death(ended)
            await self._look()
            # A rank that has said why it failed exits with 0, and its reader has the verdict.
            ended = next((index for index, status in enumerate(self.statuses) if status.exit_status), None)
            if (progress := [status.progress for status in self.statuses]) != seen:
                seen, silence, self.trouble = progress, 0.0, None
                continue
            # Intervals are counted, not the clock: time in which both processes slept is no hang.
            silence += interval
            if self.is_ready and not self.has_unsent:
                self.send(Ping())
            if silence >= patience / 2:
                self.trouble = f"The engine has made no progress for {silence:.1f} seconds."
        self._has_stalled = True
        return verdicts.stall(self._ranks, self.statuses, patience)

    def _patience_seconds(self) -> float:
        if any(status.is_compiling for status in self.statuses):
            return self._step_timeout + _COMPILER_GRACE_SECONDS
        return self._step_timeout + (0 if self.is_ready else _START_GRACE_SECONDS)

    async def _look(self) -> None:
        self.statuses = await asyncio.gather(*(rank.status() for rank in self._ranks))

    async def _await_death(self, index: int) -> Failed:
        for _ in range(_EXIT_CHECKS):
            await self._look()
            if self.statuses[index].exit_status is not None or self.statuses[index].is_unreachable:
                break
            await asyncio.sleep(_EXIT_CHECK_SECONDS)
        return self._death(index)

    def _death(self, index: int) -> Failed:
        return verdicts.death(verdicts.name_of(self._ranks, index), self.statuses[index])
