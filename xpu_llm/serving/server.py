"""Runs the HTTP server beside the engine, and ends both without cutting a stream."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
import threading
from collections.abc import Callable, Generator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from xpu_llm.engine.messages import Failed
from xpu_llm.engine.supervisor import Supervisor
from xpu_llm.spec.errors import InputError

_FLUSH_SECONDS = 3  # for slow clients to take their last event
# Longer than clients keep an idle connection, or a request can meet one that is just closing.
_KEEP_ALIVE_SECONDS = 75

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
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                log_level="warning",
                lifespan="off",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # `serve` below handles them


@contextlib.contextmanager
def serving_meanwhile(app: ASGIApp, listener: socket.socket) -> Generator[None]:
    """Answers from another thread while this one is busy, as with a download."""
    server = _HttpServer(app)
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
    engine: Supervisor,
    drain_seconds: float,
    on_loading: Callable[[float], None],
    on_ready: Callable[[str], None],
) -> Failed | None:
    """Serves until a signal, or until the engine cannot be restarted; then returns that failure."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    _allow_many_connections()
    server = _HttpServer(app)
    http = asyncio.create_task(server.serve([listener]))
    running = asyncio.create_task(engine.run(on_loading, on_ready))

    async def wait(timeout: float | None, *tasks: asyncio.Task[Any]) -> None:
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([*tasks, signalled], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()

    await wait(None, http, running)
    server.should_exit = True
    if engine.jobs:
        _log.warning(
            "Shutting down. %d open requests get %g seconds to finish.", len(engine.jobs), drain_seconds
        )
    await wait(drain_seconds, http, running)  # a second signal ends this early
    failure = running.result() if running.done() else None
    running.cancel()
    engine.stop(failure.reason if failure else "The server is shutting down.")
    await asyncio.wait([http], timeout=_FLUSH_SECONDS)
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await http
    return failure


def _allow_many_connections() -> None:
    """With the usual 1,024 files, a crowd of clients could leave none to start an engine process with."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
