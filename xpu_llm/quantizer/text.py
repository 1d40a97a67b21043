"""The token sequences on which `xpu-llm quantize` calibrates, and those on which it measures."""

import io
import json
from contextlib import suppress
from pathlib import Path
from random import Random

from xpu_llm.base.errors import InputError
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.quant.sample_text import sample_text

SEQUENCE_TOKENS = 256
CALIBRATION_SEQUENCES = 64
HELD_OUT_SEQUENCES = 8
MOST_CHARACTERS = 1 << 22
_ALL_SEQUENCES = CALIBRATION_SEQUENCES + HELD_OUT_SEQUENCES
_LEAST_SEQUENCES = 8
_PASSAGE_CHARACTERS = 8 * SEQUENCE_TOKENS  # more than a sequence takes in any ordinary text
_CHAT_EVERY = 2
_LEAST_LINE = 80  # in characters
_USER_WORDS = "USER_WORDS"

Sequences = list[list[int]]


def read_text(path: Path) -> str:
    """Up to `MOST_CHARACTERS` of it. It may be a pipe."""
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])).read(MOST_CHARACTERS)
    except OSError as error:
        raise InputError(f"Cannot read the calibration text {path}: {error.strerror or error}.") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} is binary, or in an old encoding. Give plain text in UTF-8 or UTF-16.")
    if not text.strip():
        raise InputError(f"The calibration text {path} is empty. Without a file, --calibrate samples a text.")
    return text


class Texts:
    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer, self._length = tokenizer, length
        begin = tokenizer.pretrained.bos_token_id
        self._start: list[int] = [begin] if tokenizer.backend.encode("a").ids[:1] == [begin] else []

    def split(self, text: str, path: Path) -> tuple[Sequences, Sequences]:
        """To calibrate on, and from the text's end, to measure on."""
        tokens = self._tokens(text, _ALL_SEQUENCES)
        if len(tokens) < (least := _LEAST_SEQUENCES * self._length):
            raise InputError(
                f"{path} has {len(tokens)} tokens, and calibration needs {least}. "
                "Give a longer text, or none: --calibrate then samples one."
            )
        sequences = self._sequences(tokens, _ALL_SEQUENCES)
        held_out = max(1, len(sequences) * HELD_OUT_SEQUENCES // _ALL_SEQUENCES)
        return sequences[:-held_out], sequences[-held_out:]

    def python_manual(self) -> Sequences:
        """A text that every installation has, so that the figures of different runs can be compared."""
        from pydoc_data.topics import topics  # large, and a run with a text does not need it

        return self._sequences(
            self._tokens("\n".join(topics.values()), HELD_OUT_SEQUENCES), HELD_OUT_SEQUENCES
        )

    def openings(self) -> Sequences:
        """The sample text whole, and its lines, which lead the model into their languages.

        Of the rest, some open a chat, and the others' random first tokens spread over the model's topics.
        """
        draw, size, chat = Random(0), self._tokenizer.backend.get_vocab_size(False), self._chat_opening()
        lines = [self._encode(line) for line in sample_text().splitlines() if len(line) >= _LEAST_LINE]
        given = self._sequences(self._encode(sample_text()), CALIBRATION_SEQUENCES // 8)
        given += ([*self._start, *line][: self._length // 4] for line in lines[: CALIBRATION_SEQUENCES // 2])
        return given + [
            chat if chat and index % _CHAT_EVERY == 0 else [*self._start, draw.randrange(size)]
            for index in range(CALIBRATION_SEQUENCES - len(given))
        ]

    def _chat_opening(self) -> list[int]:
        """Up to the user's first word, so that the model writes both sides."""
        with suppress(ApiError):  # it has no template
            chat = self._tokenizer.encode_chat(
                [{"role": "user", "content": _USER_WORDS}], False, self._length
            )
            return self._encode((chat.text or "").partition(_USER_WORDS)[0])[: self._length // 2]
        return []

    def _tokens(self, text: str, passages: int) -> list[int]:
        """Of a long text, only those of evenly spaced passages."""
        starts = _spread(range(0, len(text), _PASSAGE_CHARACTERS), passages)
        return [token for at in starts for token in self._encode(text[at : at + _PASSAGE_CHARACTERS])]

    def _sequences(self, tokens: list[int], most: int) -> Sequences:
        size = self._length - len(self._start)
        starts = _spread(range(0, len(tokens) - size + 1, size), most)
        return [self._start + tokens[at : at + size] for at in starts]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.backend.encode(text, add_special_tokens=False).ids)


def _spread(items: range, most: int) -> list[int]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]
