"""The engine process: `python -m xpu_llm.engine.worker FD`, where FD is a socket to the server."""

import ctypes
import errno
import gc
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from xpu_llm.engine.messages import (
    FRAME_HEADER,
    Abort,
    Failed,
    Loading,
    Message,
    Ready,
    Setup,
    Step,
    Submit,
    ToEngine,
    frame,
)
from xpu_llm.spec.errors import RefusedError, UserError
from xpu_llm.spec.sizes import MIB

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._decoder: msgspec.msgpack.Decoder[ToEngine] = msgspec.msgpack.Decoder(ToEngine)

    def send(self, message: Message) -> None:
        self._socket.sendall(frame(message))

    def receive(self) -> ToEngine:
        (length,) = FRAME_HEADER.unpack(self._read(FRAME_HEADER.size))
        return self._decoder.decode(self._read(length))

    def pending(self, wait: bool) -> Iterator[ToEngine]:
        if wait:
            yield self.receive()
        while select.select([self._socket], [], [], 0)[0]:
            yield self.receive()

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            if not (piece := self._socket.recv(length - len(data))):
                raise ConnectionError("the server has gone")
            data += piece
        return data


@contextmanager
def _reusing_freed_memory() -> Iterator[None]:
    """Or glibc unmaps the quantizer's temporaries after each slice, and loading is mostly page faults."""
    is_glibc = hasattr(_LIBC, "malloc_trim")
    if is_glibc:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
    yield
    if is_glibc:
        _LIBC.malloc_trim(0)


def _serve(channel: _Channel) -> None:
    # Imported here, so that a broken torch is reported like any other failure.
    from xpu_llm.engine.core import Engine
    from xpu_llm.engine.runner import Runner

    setup = channel.receive()
    assert isinstance(setup, Setup)
    with _reusing_freed_memory():
        runner = Runner(setup, lambda share: channel.send(Loading(share)))
    engine = Engine(setup, runner)
    gc.freeze()  # a full collection over torch's objects would stall a step
    channel.send(Ready(runner.description))
    while True:
        for message in channel.pending(wait=not engine.busy):
            if isinstance(message, Submit):
                engine.submit(message.request_id, message.job)
            elif isinstance(message, Abort):
                engine.abort(message.request_id)
        if engine.busy and (updates := engine.step()):
            channel.send(Step(updates))


def _failure(error: Exception) -> Failed:
    if isinstance(error, UserError):
        return Failed(str(error), error.exit_status)
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        reason = "The engine ran out of memory: the system refused what was planned. Set --memory-limit."
        return Failed(reason, RefusedError.exit_status)
    traceback.print_exception(error)
    return Failed(f"The engine failed with {type(error).__name__}: {error}", UserError.exit_status)


def main() -> None:
    # The server decides when to stop, also when a terminal or a service manager signals the group.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = _Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        _serve(channel)
    except ConnectionError:
        pass
    except Exception as error:
        channel.send(_failure(error))


if __name__ == "__main__":
    main()
