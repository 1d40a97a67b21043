"""llama.cpp's GBNF in Lark. llguidance's converter misreads some escapes and names, so we respell those."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
_PART = re.compile(
    r'#[^\r\n]*|"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\]|\{[\d\s,]*+\}|[\w-]+|(?P<unclosed>["\[])', re.DOTALL
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {r"\t": "\t", r"\r": "\r", r"\n": "\n"} | {f"\\{sign}": sign for sign in '\\"[]-'}


def is_gbnf(text: str) -> bool:
    return _ROOT.search(text) is not None


def as_lark(text: str) -> str:
    names = {"root": "root"}

    def respelled(match: re.Match[str]) -> str:
        part = match[0]
        if match["unclosed"]:  # searching on from each such sign would take quadratic time
            raise ValueError(f"the {part} at character {match.start()} is not closed")
        if part[0] in "#{":
            return part
        if part[0] not in '"[':  # Lark has no case of its own, no leading digit, and a rule called start
            return names.setdefault(part, f"r{len(names)}-{part}")
        opening = "[^" if part.startswith("[^") else part[0]
        characters = _CHARACTER.findall(part[len(opening) : -1])
        # In a class, a bare dash between two characters makes a range.
        inner = range(1, len(characters) - 1) if part[0] == "[" else ()
        spelled = (one if one == "-" and at in inner else _plain(one) for at, one in enumerate(characters))
        return opening + "".join(spelled) + part[-1]

    return str(gbnf_to_lark(_PART.sub(respelled, text)))


def _plain(written: str) -> str:
    if len(written) > 2:
        written = chr(int(written[2:], 16))
    if len(character := _ESCAPES.get(written, written)) > 1:
        raise ValueError(f"unknown escape {written}")
    return f"\\x{ord(character):02x}" if character.isascii() and not character.isalnum() else character
