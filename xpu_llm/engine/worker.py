"""The engine process: `python -m xpu_llm.engine.worker SERVER_PID SOCKET_FD VITALS_FD`."""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import msgspec

from xpu_llm.backends.faults import is_device_lost, is_out_of_memory
from xpu_llm.engine.messages import (
    FRAME_HEADER,
    Abort,
    Failed,
    Job,
    Loading,
    Message,
    Ready,
    Setup,
    Step,
    Submit,
    ToEngine,
    Update,
    frame,
)
from xpu_llm.engine.vitals import Vitals
from xpu_llm.spec.errors import RefusedError, UserError
from xpu_llm.spec.sizes import MIB

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIAL_ID = -1


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._poll = select.poll()  # select() fails on the high descriptors of a busy server
        self._poll.register(connection, select.POLLIN)
        self._decoder: msgspec.msgpack.Decoder[ToEngine] = msgspec.msgpack.Decoder(ToEngine)

    def send(self, message: Message) -> None:
        self._socket.sendall(frame(message))

    def receive(self) -> ToEngine:
        (length,) = FRAME_HEADER.unpack(self._read(FRAME_HEADER.size))
        return self._decoder.decode(self._read(length))

    def pending(self, wait: bool) -> Iterator[ToEngine]:
        if wait:
            yield self.receive()
        while self._poll.poll(0):
            yield self.receive()

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            if not (piece := self._socket.recv(length - len(data))):
                raise ConnectionResetError
            data += piece
        return data


@contextlib.contextmanager
def _reusing_freed_memory() -> Iterator[None]:
    """Or glibc unmaps the quantizer's temporaries after each slice, and loading is mostly page faults."""
    is_glibc = hasattr(_LIBC, "malloc_trim")
    if is_glibc:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
    yield
    if is_glibc:
        _LIBC.malloc_trim(0)


def _serve(channel: _Channel, vitals: Vitals) -> None:
    # Imported here, so that a broken torch is reported like any other failure.
    from xpu_llm.engine.core import Engine
    from xpu_llm.engine.runner import Runner

    setup = channel.receive()
    assert isinstance(setup, Setup)
    with _reusing_freed_memory():
        runner = Runner(setup, vitals, lambda share: channel.send(Loading(share)))
    engine = Engine(setup, runner)
    # A backend that cannot compute must fail the start, or each request would be blamed in turn.
    engine.submit(Submit(_TRIAL_ID, Job([0], max_tokens=1)))
    engine.launch()
    engine.collect()
    gc.freeze()  # a full collection over torch's objects would stall a step
    channel.send(Ready(runner.description))
    updates: list[Update] = []
    while True:
        for message in channel.pending(wait=not (engine.busy or updates)):
            vitals.progress.value += not engine.busy  # with work to do, only that work counts
            if isinstance(message, Submit):
                engine.submit(message)
            elif isinstance(message, Abort):
                engine.abort(message.request_id)
        engine.launch()
        if updates:
            channel.send(Step(updates))
        updates = engine.collect()


def _failure(error: Exception) -> Failed:
    if isinstance(error, UserError):
        return Failed(str(error), error.exit_status)
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if is_out_of_memory(error):
        advice = "Free some, or lower --memory-limit, or on a card --gpu-memory-utilization."
        return Failed(f"The engine ran out of memory ({text}). {advice}", RefusedError.exit_status)
    if is_device_lost(error):
        return Failed(f"The device was lost ({text}).", UserError.exit_status)
    if not isinstance(error, ConnectionError):
        traceback.print_exception(error)
    return Failed(f"The engine failed with {text}", UserError.exit_status)


def main() -> None:
    server_pid, socket_fd, vitals_fd = map(int, sys.argv[1:])
    # The server decides when to stop, also when a terminal or a service manager signals the group.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server_pid:  # it ended before that call
        return
    # When memory runs out, the system must kill this process and not the one that holds the streams.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # By default torch's threads spin for milliseconds, which on a busy machine makes a restart far slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    channel = _Channel(socket.socket(fileno=socket_fd))
    try:
        _serve(channel, Vitals(vitals_fd))
    except Exception as error:
        with contextlib.suppress(ConnectionError):  # the server has gone
            channel.send(_failure(error))


if __name__ == "__main__":
    main()
