"""Runs the HTTP server beside the engine, and ends both without cutting a stream."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Generator

import uvicorn
from fastapi import FastAPI

from xpu_llm.engine.client import EngineClient
from xpu_llm.engine.messages import Failed
from xpu_llm.spec.errors import InputError

_DRAIN_SECONDS = 5  # for open requests to finish after a signal
_FLUSH_SECONDS = 3  # for slow clients to take their last event
# Longer than clients keep an idle connection, or a request can meet one that is just closing.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Takes the port early, so that a conflict is reported before the model is loaded."""
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        # Two sockets that both allow reuse may hold one port until either listens.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {host} port {port}: {reason}. Change --host or --port.") from None
    return listener


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # `serve` below handles them


async def serve(
    app: FastAPI,
    listener: socket.socket,
    engine: EngineClient,
    on_loading: Callable[[float], None],
    on_ready: Callable[[str], None],
) -> Failed | None:
    """Serves until a signal, or until the engine fails; then returns that failure."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS + _FLUSH_SECONDS,
    )
    server = _HttpServer(config)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.listen(config.backlog)
    http = asyncio.create_task(server.serve([listener]))
    running = asyncio.create_task(engine.run(on_loading, on_ready))
    await asyncio.wait(
        [http, running, asyncio.create_task(signalled.wait())], return_when=asyncio.FIRST_COMPLETED
    )

    failure = running.result() if running.done() else None
    server.should_exit = True
    await asyncio.wait([http], timeout=_DRAIN_SECONDS)
    engine.fail_all("The server is shutting down.")
    await http
    return failure
