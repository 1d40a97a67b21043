"""One engine process, seen from the server: its messages, and whether and why it has failed."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable

import msgspec

from xpu_llm.engine.messages import (
    FRAME_HEADER,
    Failed,
    FromEngine,
    Loading,
    Ping,
    Ready,
    Setup,
    Step,
    ToEngine,
    frame,
)
from xpu_llm.engine.vitals import Vitals, create_vitals_file
from xpu_llm.spec.errors import RefusedError, UserError
from xpu_llm.spec.host import available_memory_bytes, out_of_memory_kills
from xpu_llm.spec.sizes import MIB, format_bytes

_CHECK_SECONDS = 0.25
_START_GRACE_SECONDS = 30  # importing torch from a cold disk shows no progress
_EXIT_WAIT_SECONDS = 10  # a process that is stuck in a driver may never go
_EXHAUSTED_BYTES = 32 * MIB


class EngineProcess:
    """Create it on a thread that lasts: the process is killed when that thread ends."""

    def __init__(self, setup: Setup, step_timeout: float) -> None:
        self.limits = setup.limits
        self.is_ready = False
        self.trouble: str | None = None  # a sign of failure, before the verdict
        self._step_timeout = step_timeout
        self._writer: asyncio.StreamWriter | None = None
        # A few seconds' worth, since a process takes a while to die.
        self._kill_counts = deque([out_of_memory_kills()], maxlen=40)
        with contextlib.ExitStack() as theirs:
            vitals_file = create_vitals_file()
            theirs.callback(os.close, vitals_file)
            self.vitals = Vitals(vitals_file)
            self._socket, their_socket = socket.socketpair()
            files = [theirs.enter_context(their_socket).fileno(), vitals_file]
            # A new interpreter, not a fork or multiprocessing: it must not rerun the user's script.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "xpu_llm.engine.worker", *map(str, (os.getpid(), *files))],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                env=os.environ | setup.environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            self._socket.sendall(frame(setup))

    async def run(self, on_message: Callable[[Loading | Ready | Step], None]) -> Failed:
        """Returns when the process has failed, with the cause."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        tasks = [asyncio.create_task(self._read(reader, on_message)), asyncio.create_task(self._watch())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return next(task.result() for task in tasks if task.done())
        finally:
            for task in tasks:
                task.cancel()
            self._writer.transport.abort()

    def send(self, message: ToEngine) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(frame(message))

    def kill(self) -> None:
        """Blocks until its memory is free. It holds nothing that needs saving."""
        self._process.kill()
        self._exit_status()

    async def _read(
        self, reader: asyncio.StreamReader, on_message: Callable[[Loading | Ready | Step], None]
    ) -> Failed:
        decoder: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)
        while True:
            try:
                (length,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
                message = decoder.decode(await reader.readexactly(length))
            except (asyncio.IncompleteReadError, ConnectionError):
                self.trouble = "The engine process has ended."
                return self._death(await asyncio.to_thread(self._exit_status))
            if isinstance(message, Failed):
                return message
            self.is_ready |= isinstance(message, Ready)
            on_message(message)

    async def _watch(self) -> Failed:
        interval = min(_CHECK_SECONDS, self._step_timeout / 8)
        seen, silence, status = None, 0.0, None
        while silence < (patience := self._step_timeout + (0 if self.is_ready else _START_GRACE_SECONDS)):
            await asyncio.sleep(interval)
            # Its own children may hold the socket open. One interval late, so its last words are read.
            if status is not None:
                return self._death(status)
            status = self._process.poll()
            self._kill_counts.append(out_of_memory_kills())
            if (progress := self.vitals.progress.value) != seen:
                seen, silence, self.trouble = progress, 0.0, None
                continue
            # Intervals are counted, not the clock: time in which both processes slept is no hang.
            silence += interval
            if self.is_ready and self._writer and not self._writer.transport.get_write_buffer_size():
                self.send(Ping())
            if silence >= patience / 2:
                self.trouble = f"The engine has made no progress for {silence:.1f} seconds."
        return self._stall(patience)

    def _exit_status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_WAIT_SECONDS)
        return None

    def _death(self, status: int | None) -> Failed:
        if status is None:
            return _failed("The engine process closed its connection.")
        if status == -signal.SIGKILL and out_of_memory_kills() > self._kill_counts[0]:
            return _out_of_memory("and killed the engine process")
        if status == -signal.SIGKILL:
            return _failed("The engine process was killed (SIGKILL).", from_outside=True)
        if status < 0:
            return _failed(f"The engine process crashed: {signal.strsignal(-status)} (signal {-status}).")
        return _failed(f"The engine process exited with status {status}.")

    def _stall(self, seconds: float) -> Failed:
        if (status := self._process.poll()) is not None:
            return self._death(status)
        silence = f"made no progress for {seconds:g} seconds"
        if (available := available_memory_bytes()) < _EXHAUSTED_BYTES:
            return _out_of_memory(f"with {format_bytes(available)} left, and the engine {silence}")
        if os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return _failed(f"The engine process was stopped by a signal, and {silence}.", from_outside=True)
        return _failed(f"The engine hung: it {silence} (see --step-timeout).")


def _failed(reason: str, from_outside: bool = False) -> Failed:
    return Failed(reason, UserError.exit_status, from_outside)


def _out_of_memory(consequence: str) -> Failed:
    return Failed(f"The system ran out of memory, {consequence}.", RefusedError.exit_status)
