"""Ranks as children of this process."""

import asyncio
import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import time
from collections import deque

from msgspec.structs import replace

from xpu_llm.backends.selfcheck.autotune_cache import ACTIVITY_VARIABLE, Activity, record_mishap
from xpu_llm.ipc.messages import FRAME_HEADER, WorkerConfig, frame
from xpu_llm.ipc.worker_health import WorkerHealth, create_health_file
from xpu_llm.platforms.host import out_of_memory_kills
from xpu_llm.supervisor.environment import engine_environment
from xpu_llm.supervisor.executor import Executor, Rank, Status

_EXIT_WAIT_SECONDS = 10  # a process that is stuck in a driver may never go
_KILL_MEMORY_SECONDS = 10  # a process takes a while to die


class LocalExecutor(Executor):
    def __init__(self) -> None:
        # By rank. They are held here, so that a new engine finds what the last one saved.
        self._second_tiers: dict[int, int] = {}

    @property
    def holds_second_tier(self) -> bool:
        return bool(self._second_tiers)

    def start(self, config: WorkerConfig) -> Rank:
        if config.rank not in self._second_tiers:
            self._second_tiers[config.rank] = os.memfd_create("xpu-llm-second-tier")
        return LocalRank(replace(config, second_tier_file=self._second_tiers[config.rank]))

    def close(self) -> None:
        while self._second_tiers:
            os.close(self._second_tiers.popitem()[1])


class LocalRank(Rank):
    def __init__(self, config: WorkerConfig) -> None:
        self._writer: asyncio.StreamWriter | None = None
        self._kill_counts = deque([(time.monotonic(), out_of_memory_kills())])
        if config.mishap is not None:
            record_mishap(config.mishap.risk, config.mishap.is_hang)
        with contextlib.ExitStack() as theirs:
            health_file = create_health_file()
            theirs.callback(os.close, health_file)
            self._health = WorkerHealth(health_file)
            activity_file = os.memfd_create("xpu-llm-activity")
            theirs.callback(os.close, activity_file)
            os.ftruncate(activity_file, ctypes.sizeof(Activity))
            self._activity = Activity.in_file(activity_file)
            self._socket, their_socket = socket.socketpair()
            files = [theirs.enter_context(their_socket).fileno(), health_file]
            shared = [] if config.second_tier_file is None else [config.second_tier_file]
            # A new interpreter, not a fork or multiprocessing: it must not rerun the user's script.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "xpu_llm.engine.worker", *map(str, (os.getpid(), *files))],
                stdin=subprocess.DEVNULL,
                pass_fds=[*files, activity_file, *shared],
                env=engine_environment(config)
                | {"PYTHONPATH": os.pathsep.join(sys.path), ACTIVITY_VARIABLE: str(activity_file)},
            )
            self._socket.sendall(frame(config))

    async def open(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)

    def send(self, frame: bytes) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(memoryview(frame))  # or asyncio copies what it cannot send yet

    @property
    def has_unsent(self) -> bool:
        return self._writer is None or self._writer.transport.get_write_buffer_size() > 0

    async def receive(self) -> bytes:
        try:
            (length,) = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
            return await self._reader.readexactly(length)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None

    async def status(self) -> Status:
        health, exit_status, counts = self._health, self._process.poll(), self._kill_counts
        counts.append((now := time.monotonic(), out_of_memory_kills()))
        while counts[1][0] < now - _KILL_MEMORY_SECONDS:
            counts.popleft()
        is_compiling = self._activity.is_compiling  # before the progress, which its end raises
        return Status(
            health.progress.value,
            health.newest_request.value,
            bool(health.is_waiting.value),
            bool(health.checks_collectives.value),
            is_compiling,
            self._activity.risk,
            exit_status is None and self._is_stopped(),
            exit_status,
            was_out_of_memory=counts[-1][1] > counts[0][1],
        )

    def hang_up(self) -> None:
        if self._writer is not None:
            self._writer.transport.abort()

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_SECONDS)

    def _is_stopped(self) -> bool:
        try:
            return bool(os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        except ChildProcessError:  # it has just ended
            return False
