"""Images and files in requests. The model cannot read them, so a large body need not keep them."""

import re
import secrets

# Refusing a tool's result would end the conversation, since the agent sends it again with every request.
LEFT_OUT = "[Left out: an image or a file, which this model cannot read.]"
TEXT_ONLY = "this server reads text only, and no images, audio or files"
DROPPED = f"<{secrets.token_hex(8)}>"  # in place of base64. A prompt that has it is refused.

_KEYS = rb"data|url|image_url|file_data|images|result|signature|encrypted_content"
_OPENING = rb'"(?:%b)"\s{0,64}:[\s\[]{0,64}"(?:data:[^",]{1,128},)?' % _KEYS
_ESCAPED = rb"\\[/rn]|\\u00(?:2[bB]|3[dD])"
_BASE64 = re.compile(
    rb"(?:(%b)(?:[\w+/=-]|%b){256}|%b)(?:[\w+/=-]++|%b)*+" % (_OPENING, _ESCAPED, DROPPED.encode(), _ESCAPED)
)
_LONGEST_START = 2048  # of a match, until it is certain


def drop_base64(body: bytearray, seen: int) -> None:
    """In JSON that is still arriving, of which the first `seen` bytes have been through here."""
    start = max(0, seen - _LONGEST_START)
    body[start:] = _BASE64.sub(rb"\1" + DROPPED.encode(), body[start:])
