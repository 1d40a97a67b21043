"""Fetches images from the hosts that --allowed-media-domains names, and from nowhere else."""

import asyncio
from collections.abc import Callable, Sequence

import httpx

from xpu_llm.base.sizes import MIB, format_bytes
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.images.pixels import BadImageError

_MOST_BYTES = 32 * MIB
_SECONDS = 20
_MOST_REDIRECTS = 5
# A compressed reply could unpack to any size. Some hosts refuse a client that has no name.
_HEADERS = {"Accept-Encoding": "identity", "Accept": "image/jpeg, image/png, */*", "User-Agent": "xpu-llm"}


class Fetcher:
    def __init__(self, domains: Sequence[str]) -> None:
        self._domains = {domain.lower().strip("[]").rstrip(".") for domain in domains}
        self._endings = tuple(domain[1:] for domain in self._domains if domain.startswith("*."))
        self._tls = httpx.create_ssl_context() if domains else True  # making one would stall the streams

    def checked(self, url: str | httpx.URL) -> httpx.URL:
        try:
            parsed = httpx.URL(url)
            names = {parsed.host.rstrip("."), parsed.raw_host.decode().rstrip(".")}
        except (httpx.InvalidURL, ValueError):
            raise BadImageError("has a URL that is not valid") from None
        if parsed.scheme not in ("http", "https"):
            raise BadImageError("must have a data:, http: or https: URL. Local files are never read")
        if names.isdisjoint(self._domains) and not any(name.endswith(self._endings) for name in names):
            raise BadImageError(
                f"would come from {parsed.host!r}, which --allowed-media-domains does not name. "
                "Add that host, or send the image as a data URL"
            )
        return parsed

    async def fetch(self, url: str, make_room: Callable[[int], None]) -> bytearray:
        """`make_room` gets the size of each piece before it is kept, and may raise ApiError."""
        address = self.checked(url)
        try:
            # A client of its own, so that no cookie passes from one request to another.
            client = httpx.AsyncClient(headers=_HEADERS, verify=self._tls, timeout=None)
            async with asyncio.timeout(_SECONDS), client:
                for _ in range(_MOST_REDIRECTS + 1):
                    async with client.stream("GET", address) as response:
                        if response.next_request is None:
                            return await _content(response, make_room)
                        address = self.checked(response.next_request.url)
        except (ApiError, BadImageError):
            raise
        except TimeoutError:
            raise BadImageError(f"did not arrive from {address.host} within {_SECONDS} seconds") from None
        except Exception as error:  # not all are httpx's own, such as that for a port out of range
            reason = str(error).rstrip(".") or type(error).__name__
            raise BadImageError(f"could not be fetched from {address.host}: {reason}") from None
        raise BadImageError(f"is behind more than {_MOST_REDIRECTS} redirects")


async def _content(response: httpx.Response, make_room: Callable[[int], None]) -> bytearray:
    if response.status_code != httpx.codes.OK:
        raise BadImageError(f"could not be fetched: {response.url.host} answered {response.status_code}")
    too_large = BadImageError(f"has more than the {format_bytes(_MOST_BYTES)} that are fetched from a URL")
    if int(response.headers.get("content-length", 0)) > _MOST_BYTES:
        raise too_large
    file = bytearray()
    async for piece in response.aiter_raw():
        if len(file) + len(piece) > _MOST_BYTES:
            raise too_large
        make_room(len(piece))
        file += piece
    return file
