"""The model's tokenizer and chat template, through transformers, so that they equal transformers'."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import tokenizers

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.control_tokens import ChatText, ControlTokens
from xpu_llm.frontend.errors import ApiError, context_exceeded
from xpu_llm.frontend.lean_loading import return_freed_memory
from xpu_llm.frontend.pacing import bounded_template, go_on
from xpu_llm.frontend.protocol.media import DROPPED
from xpu_llm.frontend.tokenizer_loading import load_pretrained

# Tokenizing takes some hundred bytes per character, so longer texts are first counted in pieces.
_PIECE_CHARACTERS = 1 << 13
_OVERLAP_CHARACTERS = 1 << 11
_QUICK_PIECES = 8

# Byte-level vocabularies write printable bytes as themselves and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    text: str | None = None  # if it came as text; then with each token's place in it
    offsets: Sequence[int] | None = None


class Tokenizer:
    def __init__(self, source: ModelSource, chat_template: str | None, trust_remote_code: bool) -> None:
        self.pretrained = load_pretrained(source, trust_remote_code)
        if chat_template is not None:
            self.pretrained.chat_template = _read_template(chat_template)
        self.backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
        # tokenizer.json may have been saved with these on.
        self.backend.no_truncation()
        self.backend.no_padding()
        if isinstance(self.backend.model, tokenizers.models.BPE):
            # It caches words, and to Gemma's a whole prompt is one: 64 MiB after 10,000 short prompts.
            self.backend.model._resize_cache(0)
        self.end_token: int | None = self.pretrained.eos_token_id
        decoder = self.backend.decoder
        self._byte_level = decoder is not None and "ByteLevel" in json.dumps(
            json.loads(decoder.__getstate__())
        )
        self._added = {id: token.content for id, token in self.backend.get_added_tokens_decoder().items()}
        templates = self.pretrained.chat_template or {}
        self.templates: dict[str, str] = {"default": templates} if isinstance(templates, str) else templates
        self.control_tokens = ControlTokens(self.backend, "".join(self.templates.values()))
        return_freed_memory()

    def encode(self, text: str | ChatText, add_special_tokens: bool, context: int) -> Prompt:
        """In a plain string, a control token may be spelled out."""
        chat = text if isinstance(text, ChatText) else ChatText(text, text)
        _check_characters(chat.text)
        self.reject_if_far_too_long(chat.text, context)
        ids, starts = self.control_tokens.encode(chat.text, chat.masked)
        before, after = self.around(add_special_tokens)
        offsets = array("i", [0] * len(before) + starts + [0] * len(after))
        return Prompt(before + ids + after, chat.text, offsets)

    def encode_any_length(self, text: str | ChatText, add_special_tokens: bool) -> "array[int]":
        before, after = self.around(add_special_tokens)
        return array("i", chain(before, chain.from_iterable(self._in_pieces(text)), after))

    def first_tokens(self, text: str | ChatText, most: int) -> list[int]:
        """Without special ones. Of a long text it leaves the rest unread, once it has more than `most`."""
        if isinstance(text, str) and len(text) <= _PIECE_CHARACTERS:
            _check_characters(text)
            return list(self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        tokens: list[int] = []
        for piece in self._in_pieces(text):
            tokens += piece
            if len(tokens) > most:
                break
        return tokens

    def reach(self, text: str, most: int) -> int:
        """So many of its characters are the whole text, or have more than `most` tokens."""
        if len(text) > _PIECE_CHARACTERS:
            for count, tokens in enumerate(accumulate(map(len, self._in_pieces(text))), 1):
                if tokens > most:
                    return count * _PIECE_CHARACTERS + _OVERLAP_CHARACTERS
        return len(text)

    def _in_pieces(self, text: str | ChatText) -> Iterator[list[int]]:
        """In bounded memory. Pieces overlap, so only a word longer than that can come out otherwise."""
        chat = text if isinstance(text, ChatText) else ChatText(text, text)
        _check_characters(chat.text)
        length = len(chat.text)
        for first in range(0, length, _PIECE_CHARACTERS):
            go_on(slowly=first >= _QUICK_PIECES * _PIECE_CHARACTERS)
            start, end = max(0, first - _OVERLAP_CHARACTERS), first + _PIECE_CHARACTERS
            piece = slice(start, end + _OVERLAP_CHARACTERS)
            ids, offsets = self.control_tokens.encode(chat.text[piece], chat.masked[piece])
            places = (min(start + offset, length - 1) for offset in offsets)
            yield [token for token, at in zip(ids, places, strict=True) if first <= at < end]

    def encode_chat(
        self, messages: list[dict[str, Any]], add_generation_prompt: bool, context: int
    ) -> Prompt:
        """For messages of our own. A client's go through `ChatTemplate`."""
        with bounded_template(seconds=1):
            text = self.render_chat(messages, add_generation_prompt=add_generation_prompt)
        return self.encode(text, False, context)

    def render_chat(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        if not self.pretrained.chat_template:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start with --chat-template."
            )
        try:
            return str(self.pretrained.apply_chat_template(messages, tokenize=False, **variables))
        except Exception as error:  # a template is a program, and may fail in any way
            reason = str(error).partition("Final message to continue")[0]  # the prompt follows
            raise ApiError(f"The chat template rejected the messages: {reason}", param="messages") from None

    def reject_if_far_too_long(self, text: str, context: int) -> None:
        tokens = 0
        for start in range(0, len(text) if len(text) > _PIECE_CHARACTERS else 0, _PIECE_CHARACTERS):
            go_on()
            piece = text[start : start + _PIECE_CHARACTERS].encode(errors="replace").decode()
            tokens += len(self.backend.encode_batch([piece], add_special_tokens=False)[0])
            if tokens > 1.1 * context:  # each cut may add a token or two
                read = min(len(text), start + _PIECE_CHARACTERS)
                raise context_exceeded(
                    context, f"the prompt has about {tokens * len(text) // read} tokens", "prompt"
                )

    def added_token(self, text: str) -> int | None:
        token: int | None = self.backend.token_to_id(text)
        return token if token in self._added else None

    def special_tokens(self, texts: Iterable[str]) -> dict[int, str]:
        """Those of the texts that are one token, which decoding skips."""
        tokens = {token: text for text in texts if (token := self.added_token(text)) is not None}
        return {token: text for token, text in tokens.items() if not self.backend.decode([token])}

    def token_bytes(self, token: int) -> bytes:
        """Empty for the unused ids with which some models pad their vocabulary."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece: str = self.backend.id_to_token(token) or ""
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def token_text(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it, so that such tokens stay distinct."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def lower_case(self) -> None:
        """From now on, before whatever else the tokenizer does to a text."""
        steps = [tokenizers.normalizers.Lowercase(), self.backend.normalizer]
        self.backend.normalizer = tokenizers.normalizers.Sequence(
            [step for step in steps if step is not None]
        )

    def around(self, add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text."""
        if not add_special_tokens:
            return [], []
        sample = self.backend.encode("a")
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])


def _check_characters(text: str) -> None:
    if DROPPED in text:
        raise ApiError(
            "The request is too large to keep the base64 in its text.", code="context_length_exceeded"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ApiError(f"The prompt has half of a surrogate pair at character {error.start}.") from None


def _read_template(path_or_text: str) -> str:
    if "{{" in path_or_text or "{%" in path_or_text:
        return path_or_text
    try:
        return Path(path_or_text).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read --chat-template {path_or_text}: {error}.") from None
