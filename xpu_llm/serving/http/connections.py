"""Accepts only as many connections as the plan and the limit on open files allow."""

import asyncio
import contextlib
import logging
import math
import os
import resource
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from starlette.types import Scope

# For what the server opens later: an engine's sockets and pipes, a grammar's trial, files in /proc.
_SPARE_FILES = 48
_FIRST_READ_BYTES = 8 << 10  # so that a request which must wait holds little
_READ_BYTES = 64 << 10
_GRACE_SECONDS = 1  # for a new connection's request to arrive
_UNREAD_SECONDS = 10
_RETRY_SECONDS = 0.05

HttpProtocol = Callable[[dict[str, Any]], asyncio.Protocol]  # from the state that its requests get

_log = logging.getLogger(__name__)


def connection_of(scope: Scope) -> "Connection":
    return cast(Connection, scope["state"]["connection"])


class Connection(asyncio.BufferedProtocol):
    """Around the HTTP protocol: it reads in small pieces, and knows when it waits for the client."""

    def __init__(self, http: HttpProtocol, others: set["Connection"], buffer: memoryview) -> None:
        self.is_uploading = False
        self.idle_since: float | None = time.monotonic()  # None while a whole request is worked on
        self._unread_since: float | None = None
        self._http, self._others, self._buffer = http({"connection": self}), others, buffer

    @property
    def is_unread(self) -> bool:
        """Whether the kernel holds all that it will take for this client, so that sending must wait."""
        return self._unread_since is not None

    @property
    def unread_seconds(self) -> float:
        return 0 if self._unread_since is None else time.monotonic() - self._unread_since

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)
        self._others.add(self)
        self._http.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._others.discard(self)
        self._http.connection_lost(error)
        del self._http  # it refers back to this, and holds buffers

    def get_buffer(self, wanted: int) -> memoryview:
        return self._buffer[: _READ_BYTES if self.is_uploading else _FIRST_READ_BYTES]

    def buffer_updated(self, size: int) -> None:
        self._http.data_received(self._buffer[:size].tobytes())

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._unread_since = time.monotonic()
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._unread_since = None
        self._http.resume_writing()


def allowed_connections(wanted: int) -> int:
    """After raising the limit on open files as far as it goes."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(1, min(wanted, files - len(os.listdir("/proc/self/fd")) - _SPARE_FILES))


async def accept(listener: socket.socket, http: HttpProtocol, most: int) -> None:
    """Beyond `most`, a client waits until a connection ends or can be closed. It closes `listener`."""
    loop, buffer = asyncio.get_running_loop(), memoryview(bytearray(_READ_BYTES))
    connections: set[Connection] = set()
    listener.setblocking(False)
    listener.listen(socket.SOMAXCONN)
    protocol = partial(Connection, http, connections, buffer)
    with listener:
        while True:
            try:
                clients = [(await loop.sock_accept(listener))[0]]
                while len(connections) >= most:
                    await asyncio.sleep(0 if _close_one(connections) else _RETRY_SECONDS)
                # All that wait, since a busy event loop comes back here only a few times a second.
                with contextlib.suppress(OSError):
                    while len(connections) + len(clients) < most:
                        clients.append(listener.accept()[0])
                await asyncio.gather(*(loop.connect_accepted_socket(protocol, one) for one in clients))
            except OSError as error:
                _log.warning("A connection could not be accepted: %s.", error)
                await asyncio.sleep(_GRACE_SECONDS)


def _close_one(connections: set[Connection]) -> bool:
    """The one that has been without a whole request for longest, or else whose reply nobody reads."""
    oldest = min(connections, key=lambda one: math.inf if one.is_unread else one.idle_since or math.inf)
    if oldest.is_unread or time.monotonic() - (oldest.idle_since or math.inf) < _GRACE_SECONDS:
        oldest = max(connections, key=lambda one: one.unread_seconds)
        if oldest.unread_seconds < _UNREAD_SECONDS:
            return False
    oldest.transport.abort()
    return True
