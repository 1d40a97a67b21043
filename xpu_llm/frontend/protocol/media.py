"""Images and files in requests. In a message's text a mark stands for each, which no client can spell."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass

# Refusing a tool's result would end the conversation, since the agent sends it again with every request.
LEFT_OUT = "[Left out: an image or a file, which this model cannot read.]"
DROPPED = f"<{secrets.token_hex(8)}>"  # in place of base64. A prompt that has it is refused.
HELD = "held:"  # in place of a URL, for an image that the message holds as an object

# Of letters and digits, so that neither a template nor the mask of control tokens changes it.
_SECRET = secrets.token_hex(8)
_OPEN, _CLOSE = f"open{_SECRET}", f"close{_SECRET}"
# With the line breaks that join it to the parts beside it.
MARKED = re.compile(rf"(?P<before>\n?){_OPEN}(?P<url>.*?){_CLOSE}(?P<after>\n?)", re.DOTALL)
NUMBERED = re.compile(rf"image{_SECRET}n(\d+)z")

_KEYS = rb"data|url|image_url|file_data|images?|result|signature|encrypted_content"
_ESCAPED = rb"\\[/rn]|\\u00(?:2[bB]|3[dD])"
_BASE64, _NEXT_IN_A_LIST = (  # the second counts only right after a match
    re.compile(
        rb'(?:(?P<opening>%b"(?:data:[^",]{1,128},)?)(?=(?:[\w+/=-]|%b){256})|%b(?:\d{1,9}>)?)'
        rb"(?P<text>(?:[\w+/=-]++|%b)*+)" % (before, _ESCAPED, DROPPED.encode(), _ESCAPED)
    )
    for before in (rb'"(?:%b)"\s{0,64}:[\s\[]{0,64}' % _KEYS, rb'"\s{0,64},\s{0,64}')
)
_LONGEST_START = 2048  # of a match, until it is certain


@dataclass(frozen=True)
class Media:
    """What the served model reads beside text."""

    sees_images: bool = False
    why_not: str | None = None  # if it has a vision tower

    @property
    def refusal(self) -> str:
        if self.sees_images:
            return "this server reads text and images (in base64 or by URL), and no audio, video or files"
        reason = f" ({self.why_not.rstrip('.')})" if self.why_not else ""
        return f"this server reads text only, and no images, audio or files{reason}"


TEXT_ONLY = Media()


def marked(url: str) -> str:
    """An empty one is for a part that no model here can read."""
    return f"{_OPEN}{url}{_CLOSE}"


def has_marks(text: str) -> bool:
    return _OPEN in text


def between(first: str, second: str, usual: str) -> str:
    """What joins two texts. Beside a mark it is the line break that `MARKED` takes."""
    return "\n" if first.endswith(_CLOSE) or second.startswith(_OPEN) else usual


def numbered(number: int) -> str:
    return f"image{_SECRET}n{number}z"


def data_url(base64: str) -> str:
    return base64 if base64.startswith("data:") else f"data:;base64,{base64}"


def image_url_in(part: dict[str, object]) -> str | None:
    """Of an image part of chat completions, Responses or Messages."""
    source = part.get("source")
    if part.get("type") == "image" and isinstance(source, dict):
        if isinstance(data := source.get("data"), str):
            return data_url(data)
        url = source.get("url")
    else:
        url = part.get("url", part.get("image")) if part.get("type") == "image" else part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
    return url if url and isinstance(url, str) else None


def replace_base64(body: bytearray, seen: int, replacement: Callable[[re.Match[bytes]], bytes]) -> None:
    """In JSON that is still arriving, of which the first `seen` bytes have been through here."""
    start = max(0, seen - _LONGEST_START)
    text, end = bytes(body[start:]), 0
    del body[start:]
    while match := (end and _NEXT_IN_A_LIST.match(text, end)) or _BASE64.search(text, end):
        body += text[end : match.start()] + replacement(match)
        end = match.end()
    body += text[end:]


def drop_base64(body: bytearray, seen: int) -> None:
    replace_base64(body, seen, lambda match: (match["opening"] or b"") + DROPPED.encode())
