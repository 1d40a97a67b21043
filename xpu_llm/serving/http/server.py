"""Runs the HTTP server beside the engine, and ends both without cutting a stream."""

import asyncio
import contextlib
import ctypes
import logging
import signal
import socket
import threading
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Limits
from xpu_llm.ipc.messages import Failed
from xpu_llm.memory.reserves import SPARE_CONNECTIONS
from xpu_llm.serving.http.connections import accept, allowed_connections
from xpu_llm.supervisor.supervisor import Supervisor

_FLUSH_SECONDS = 3  # for slow clients to take their last event
# Longer than clients keep an idle connection, or a request can meet one that is just closing.
_KEEP_ALIVE_SECONDS = 75
_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES = -3, 128 << 10

_log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """Takes the port early, so that a conflict is reported before the model is loaded."""
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {host} port {port}: {reason}. Change --host or --port.") from None
    return listener


class _HttpServer(uvicorn.Server):
    """uvicorn would accept any number of connections, so it is handed them one by one."""

    def __init__(self, app: ASGIApp, most_connections: int) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=H11Protocol,
                ws="none",
                log_config=None,
                log_level="warning",
                lifespan="off",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self._most_connections = most_connections

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        (listener,) = sockets or []
        http = partial(H11Protocol, self.config, self.server_state)
        self._accepting = asyncio.create_task(accept(listener, http, self._most_connections))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # `serve` below handles them


@contextlib.contextmanager
def serving_meanwhile(app: ASGIApp, listener: socket.socket) -> Generator[None]:
    """Answers from another thread while this one is busy, as with a download."""
    server = _HttpServer(app, allowed_connections(SPARE_CONNECTIONS))
    thread = threading.Thread(target=server.run, args=[[listener.dup()]], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_FLUSH_SECONDS)


async def serve(
    app: ASGIApp,
    listener: socket.socket,
    engines: Sequence[Supervisor],
    run: Coroutine[Any, Any, Failed | None],
    stop: Callable[[str], None],
    drain_seconds: float,
) -> Failed | None:
    """Serves until a signal, or until `run` has given the engines up; then returns that failure."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    _return_large_blocks()
    server = _HttpServer(app, _most_connections(engine.requests.limits for engine in engines))
    http = asyncio.create_task(server.serve([listener]))
    running = asyncio.create_task(run)

    async def wait(timeout: float | None, *tasks: asyncio.Task[Any]) -> None:
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([*tasks, signalled], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()

    await wait(None, http, running)
    server.should_exit = True
    if count := sum(len(engine.requests) for engine in engines):
        _log.warning("Shutting down. %d open requests get %g seconds to finish.", count, drain_seconds)
    await wait(drain_seconds, http, running)  # a second signal ends this early
    failure = running.result() if running.done() else None
    running.cancel()
    stop(failure.reason if failure else "The server is shutting down.")
    await asyncio.wait([http], timeout=_FLUSH_SECONDS)
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await http
    return failure


def _return_large_blocks() -> None:
    """Left to itself, glibc raises this threshold after a large request, and keeps what later ones free."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)


def _most_connections(by_model: Iterable[Limits]) -> int:
    places = sum(limits.max_num_seqs + limits.max_queued_requests for limits in by_model)
    if (most := allowed_connections(places + SPARE_CONNECTIONS)) < places:
        _log.warning("The limit on open files (ulimit -n) allows %d connections. Further clients wait.", most)
    return most
