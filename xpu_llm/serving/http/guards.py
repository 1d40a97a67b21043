"""Checks of a request's headers: the host that it names, and the API key."""

import ipaddress
import secrets
import socket
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from xpu_llm.frontend.errors import ApiError
from xpu_llm.serving.http.errors import error_response

PAGE_FILES = "/page/static/"  # they hold no secret, and the page must load to ask for the key
_OPEN_PATHS = ("/", "/health", "/live", "/metrics")
_MOST_HEADERS = 100
# No web page can have these names. The last two are how containers reach the machine that they run on.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")


def host_names(listener: socket.socket, host: str, allowed: Collection[str] | None) -> frozenset[str]:
    """The names under which the server answers, as it does under any IP address.

    A web page can point its own name at 127.0.0.1 (DNS rebinding), and its requests then carry that name.
    """
    if allowed is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        return frozenset("*")
    return frozenset(map(_name, (*_LOCAL_NAMES, socket.gethostname(), host, *(allowed or ()))))


class Guards:
    def __init__(self, app: ASGIApp, hosts: frozenset[str], api_key: str | None) -> None:
        self._app = app
        self._hosts = hosts
        self._domains = tuple(host[1:] for host in hosts if host.startswith("*"))
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if len(scope["headers"]) > _MOST_HEADERS:
                scope["headers"].clear()  # they would stay with the connection
                raise ApiError(f"The request has more than {_MOST_HEADERS} headers.", status=431)
            self._check_host(Headers(scope=scope).get("host", "localhost"))
            if scope["path"] not in _OPEN_PATHS and not scope["path"].startswith(PAGE_FILES):
                self._check_key(Headers(scope=scope))
        except ApiError as error:
            return await error_response(error, scope)(scope, receive, send)
        await self._app(scope, receive, send)

    def _check_host(self, header: str) -> None:
        if (name := _name(header)) in self._hosts or name.endswith(self._domains):
            return
        try:
            ipaddress.ip_address(name)
        except ValueError:
            message = f"This server does not answer as {name!r}. To allow that name, use --allowed-hosts."
            raise ApiError(message, status=403, code="host_not_allowed") from None

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in given):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(message, status=401, code="invalid_api_key")


def _name(host: str) -> str:
    """Without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")
