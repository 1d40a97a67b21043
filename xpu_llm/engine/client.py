"""The server's end of the engine process. Every submitted job gets a last update, whatever happens."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

import msgspec

from xpu_llm.engine.messages import (
    FRAME_HEADER,
    Abort,
    Failed,
    FromEngine,
    Job,
    Loading,
    Ready,
    Setup,
    Step,
    Submit,
    Update,
    frame,
)
from xpu_llm.spec.errors import UserError

_EXIT_WAIT_SECONDS = 5


class EngineClient:
    """Starts the process at once, so that it loads while the server prepares itself."""

    def __init__(self, setup: Setup) -> None:
        self.unavailable: str | None = "The model is loading."  # why a job would not be served
        self._ids = itertools.count()
        self._listeners: dict[int, Callable[[Update], None]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            # A new interpreter, not a fork or multiprocessing: it must not rerun the user's script.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "xpu_llm.engine.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._socket.sendall(frame(setup))

    async def run(self, on_loading: Callable[[float], None], on_ready: Callable[[str], None]) -> Failed:
        """Delivers the engine's messages for as long as it lives, and returns why it ended."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        decoder: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)
        while True:
            try:
                (length,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
                message = decoder.decode(await reader.readexactly(length))
            except (asyncio.IncompleteReadError, ConnectionError):
                message = Failed(await asyncio.to_thread(self._cause_of_death), UserError.exit_status)
            match message:
                case Step():
                    for update in message.updates:
                        self._deliver(update)
                case Loading():
                    on_loading(message.share)
                case Ready():
                    self.unavailable = None
                    on_ready(message.description)
                case Failed():
                    self.fail_all(message.reason)
                    return message

    def submit(self, job: Job, listener: Callable[[Update], None]) -> int:
        request_id = next(self._ids)
        if self.unavailable is not None:
            listener(Update(request_id, error=self.unavailable))
        else:
            self._listeners[request_id] = listener
            self._send(Submit(request_id, job))
        return request_id

    def abort(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None) is not None:
            self._send(Abort(request_id))

    def fail_all(self, reason: str) -> None:
        """Ends every open job with an error, and takes no more."""
        self.unavailable = reason
        for request_id in list(self._listeners):
            self._deliver(Update(request_id, error=reason))

    def close(self) -> None:
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()

    def _send(self, message: Submit | Abort) -> None:
        assert self._writer is not None
        self._writer.write(frame(message))

    def _deliver(self, update: Update) -> None:
        if (listener := self._listeners.get(update.request_id)) is not None:
            if update.finish_reason or update.error:
                del self._listeners[update.request_id]
            listener(update)

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(_EXIT_WAIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "The engine process closed its connection."
        if status == -signal.SIGKILL:
            return "The engine process was killed (SIGKILL), by a user or by the system for lack of memory."
        if status < 0:
            return f"The engine process crashed: {signal.strsignal(-status)} (signal {-status})."
        return f"The engine process exited with status {status}."
