"""The memory of a tokenizer that transformers loads alone, which follows its files and not the vocabulary.

That is any but a BPE tokenizer.json without code of its own. A test holds the factors to measured peaks.
"""

import re
from contextlib import suppress

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.memory.buffer import Buffer, Kind, Lifetime, Place

_HELD_PER_BYTE, _LOADING_PER_BYTE = 34, 16
_JSON_PER_SENTENCEPIECE_BYTE = 4  # its files hold no merges
_MERGES = re.compile(rb'"merges"\s*:\s*\[\s*[\["]')


def plain_file_bytes(source: ModelSource, trust_remote_code: bool) -> int:
    """Without white space, and of the files that are on this machine. 0 for any other tokenizer."""

    def content(name: str) -> bytes:
        return path.read_bytes() if source.is_here(name) and (path := source.find(name)) else b""

    with suppress(InputError, OSError):  # loading the tokenizer names what is wrong
        if source.has_gguf_tokenizer:
            return 0
        has_config = trust_remote_code and content("tokenizer_config.json")
        runs_code = has_config and "auto_map" in Fields.read(source.require("tokenizer_config.json"))
        text = content("tokenizer.json")
        if _MERGES.search(text) and not runs_code:
            return 0
        text = text or content("vocab.json") + content("merges.txt")
        spaces = sum(map(text.count, b" \r\n\t"))
        return len(text) - spaces or _JSON_PER_SENTENCEPIECE_BYTE * len(content("tokenizer.model"))
    return 0


def buffers(file_bytes: int) -> list[Buffer]:
    entries = (
        ("transformers' tokenizer", _HELD_PER_BYTE, Lifetime.RUN),
        ("loading transformers' tokenizer", _LOADING_PER_BYTE, Lifetime.LOAD),
    )
    return [
        Buffer(name, Kind.RESERVE, (factor * file_bytes,), lifetime=lifetime, place=Place.HOST)
        for name, factor, lifetime in entries
        if file_bytes
    ]
