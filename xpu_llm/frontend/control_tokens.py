"""Text in a message stays text: only the chat template makes control tokens.

While the template runs, the characters with which control tokens begin are masked in all that a client has
sent. transformers' `sanitize_control_tokens` misses keys, and tokens that a template joins from parts.
"""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import tokenizers

from xpu_llm.frontend.errors import ApiError

# Rare letters (Yi, and rare ideographs), which `tojson` and `repr` leave as they are.
_STAND_INS = range(0xA000, 0xA48D), range(0x3400, 0x4DB6)

Tokens = tuple[list[int], list[int]]  # ids, and where in the text each begins


@dataclass(frozen=True)
class ChatText:
    text: str
    masked: str  # of the same length: what still spells a control token here is the template's


class Mask:
    def __init__(self, signs: str, data: object, template: str) -> None:
        """For those signs in the strings of `data`."""
        written = json.dumps(data, ensure_ascii=False, default=str)
        self.characters, free = len(written), _absent_from(written + template)
        self._stand_ins = {character: next(free) for character in signs}

    def over(self, value: Any) -> Any:
        if isinstance(value, str):
            for character, stand_in in self._stand_ins.items():
                value = value.replace(character, stand_in)
        elif isinstance(value, dict):
            return {self.over(key): self.over(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            return [self.over(item) for item in value]
        return value

    def lifted(self, masked: str) -> ChatText:
        for stand_in in self._stand_ins.values():
            masked = masked.replace(_escape(stand_in), stand_in)
        text = masked
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return ChatText(text, masked)


class ControlTokens:
    """The special tokens, and the other added ones that the template writes."""

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._texts = {
            id: text
            for id, token in self._added.items()
            if (text := token.content.strip()) and (token.special or text in template)
        }
        self.signs = "".join(sorted({"<", *map(_marking_character, self._texts.values())}))

    def encode(self, text: str, masked: str) -> Tokens:
        encoding = _encode(self._backend, text)
        ids, spans = encoding.ids, encoding.offsets
        if any(self._is_spelled(id, text, masked, *span) for id, span in zip(ids, spans, strict=True)):
            return self._encode_as_text(text, masked)
        return ids, [start for start, _ in spans]

    def _is_spelled(self, id: int, text: str, masked: str, start: int, end: int) -> bool:
        """Whether it is a control token that a client has had a part in."""
        return id in self._texts and text[start:end] != masked[start:end]

    def _encode_as_text(self, text: str, masked: str) -> Tokens:
        """In one go, with a separator for each real added token: a word's tokens depend on its place."""
        encoding, separator = _encode(self._backend, masked), self._separator
        real = [
            (id, start, end)
            for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if id in self._added and self._added[id].content.strip() in masked[start:end]
        ]
        edges = [0, *chain.from_iterable(span for _, *span in real), len(text)]
        joined = separator.join(text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
        plain, pending, shift = _encode(self._plain, joined), iter(real), 0
        ids, starts = [], []
        for id, (start, end) in zip(plain.ids, plain.offsets, strict=True):
            if (piece := joined[start:end]) == separator:
                id, real_start, real_end = next(pending)
                ids.append(id)
                starts.append(real_start)
                shift = real_end - end
            else:
                # Some vocabularies hold a control token as an ordinary word too.
                own = self._letter_by_letter(piece) if self._texts.get(id) == piece else [id]
                ids += own
                starts += [start + shift] * len(own)
        return ids, starts

    def _letter_by_letter(self, text: str) -> list[int]:
        return [token.id for letter in text for token in self._backend.model.tokenize(letter)]

    @cached_property
    def _separator(self) -> str:
        return f"<{secrets.token_hex(8)}>"

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """It shares the vocabulary, and knows no added token but the separator."""
        plain = tokenizers.Tokenizer(self._backend.model)
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        plain.add_special_tokens([self._separator])
        return plain


def _encode(backend: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    # The batch call releases the GIL, and the single one does not.
    return backend.encode_batch([text], add_special_tokens=False)[0]


def _marking_character(token: str) -> str:
    """One without which it cannot be spelled. A token of letters alone cannot be told from a word."""
    signs = [character for character in token if not (character.isalnum() or character in "_ ")]
    return next((sign for sign in signs if sign in "<["), signs[0] if signs else "")


def _escape(character: str) -> str:
    return f"\\u{ord(character):04x}"


def _absent_from(text: str) -> Iterator[str]:
    letters = set() if text.isascii() else set(text)
    for character in map(chr, chain(*_STAND_INS)):
        if character not in letters and _escape(character) not in text:
            yield character
    raise ApiError("The messages hold nearly every rare letter of Unicode, and cannot be read safely.")
