"""The files that a request carries in base64."""

import binascii
import re
from collections.abc import Callable

from xpu_llm.frontend.images.pixels import BadImageError
from xpu_llm.frontend.protocol.media import DROPPED, replace_base64

_ESCAPES = {rb"\/": b"/", rb"\n": b"", rb"\r": b"", rb"\u002b": b"+", rb"\u002B": b"+"}
_ESCAPES |= {rb"\u003d": b"", rb"\u003D": b""}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NO_DIGITS = b"= \t\r\n"
_PLACE = re.compile(rf"{DROPPED}(\d{{1,9}})>")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytearray:
    """Its media type is ignored: clients often name the wrong one."""
    head, _, text = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise BadImageError("has a data URL that does not begin like data:image/png;base64,")
    try:
        return bytearray(_decoded(text.encode().translate(_URL_SAFE, _NO_DIGITS)))
    except ValueError:
        raise BadImageError("is not valid base64") from None


class Attachments:
    """Takes the base64 out of a large body while it arrives, so that the JSON to be parsed stays small."""

    def __init__(self, has_room: Callable[[int], bool]) -> None:
        """`has_room` is asked for the bytes of all files. A file for which there is none is lost."""
        self.wanted_bytes = 0  # with those that were lost
        self._has_room, self._bytes = has_room, 0
        self._files: list[bytearray | None] = []
        self._rest = b""  # of the last file, up to three digits

    def take_from(self, body: bytearray, seen: int) -> None:
        """As `drop_base64`."""
        replace_base64(body, seen, self._take)

    def finish(self) -> None:
        if len(self._rest) > 1 and (file := self._files[-1]) is not None:
            file += _decoded(self._rest)
        self._rest = b""

    def place_in(self, url: str) -> int | None:
        """Of the file that was taken from this data URL."""
        found = _PLACE.search(url)
        return int(found[1]) if found and int(found[1]) < len(self._files) else None

    def file(self, place: int) -> bytearray | None:
        return self._files[place]

    def _take(self, match: re.Match[bytes]) -> bytes:
        if match["opening"]:
            self.finish()
            self._files.append(bytearray())
        elif not (match["text"] and self._files):
            return match[0]
        text = match["text"]
        for escape, sign in _ESCAPES.items() if b"\\" in text else ():
            text = text.replace(escape, sign)
        text = self._rest + text.translate(_URL_SAFE, _NO_DIGITS)
        whole = len(text) - len(text) % 4
        self._add(_decoded(text[:whole]))
        self._rest = text[whole:]
        return b"%b%b%d>" % (match["opening"] or b"", DROPPED.encode(), len(self._files) - 1)

    def _add(self, data: bytes) -> None:
        self.wanted_bytes += len(data)
        if (file := self._files[-1]) is None:
            return
        if self._has_room(self._bytes + len(data)):
            file += data
            self._bytes += len(data)
        else:
            self._files[-1] = None
            self._bytes -= len(file)


def _decoded(digits: bytes) -> bytes:
    return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
