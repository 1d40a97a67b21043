"""From texts and pairs of texts to the engine's prompts, cut as sentence-transformers cuts them."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from xpu_llm.frontend.errors import ApiError, context_exceeded
from xpu_llm.frontend.pooling.frame import Frame
from xpu_llm.frontend.tokenizer import Tokenizer

_TO_TRUNCATE = 'Shorten it, or send "truncate_prompt_tokens": -1 to have it cut'


class Input(NamedTuple):
    token_ids: "array[int]"
    second_text: int | None = None


@dataclass(frozen=True)
class Room:
    """How long an input may be, and what happens to a longer one."""

    tokens: int
    truncates: bool
    param: str

    @classmethod
    def of(cls, asked: int | None, context: int, param: str) -> "Room":
        if asked is not None and asked > context:
            raise ApiError(
                f"truncate_prompt_tokens is {asked}, and the maximum context length is {context} tokens. "
                "-1 stands for that.",
                param="truncate_prompt_tokens",
            )
        return cls(context if asked in (None, -1) else asked, asked is not None, param)

    def for_text(self, index: int, length: int, around: int) -> int:
        """How many of a text's tokens stay, beside those that are put around it."""
        if length + around == 0:
            raise ApiError(f"Input {index} is empty.", param=self.param)
        if length + around <= self.tokens:
            return length
        if not self.truncates:
            detail = f"input {index} has at least {length + around} tokens. {_TO_TRUNCATE}"
            raise context_exceeded(self.tokens, detail, self.param)
        if self.tokens <= around:
            message = f"Cutting to {self.tokens} tokens leaves no text, since the model adds {around} to it."
            raise ApiError(message, param="truncate_prompt_tokens")
        return self.tokens - around


class InputWriter:
    def __init__(self, tokenizer: Tokenizer, prefix: str, frame: Frame | None) -> None:
        self._tokenizer, self._prefix, self.frame = tokenizer, prefix, frame
        self._single = tokenizer.around(add_special_tokens=True)
        # What the tokenizer puts before, between and after two texts.
        sample = tokenizer.backend.encode("a", "a")
        first, second = ([at for at, text in enumerate(sample.sequence_ids) if text == n] for n in (0, 1))
        ids = sample.ids
        self._pair = ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :]
        has_types = "token_type_ids" in tokenizer.pretrained.model_input_names and 1 in sample.type_ids
        # How far after the first text the second type begins.
        self._second_type = sample.type_ids.index(1) - first[-1] - 1 if has_types else None

    def added_tokens(self, instruction: str | None) -> int:
        """At most, to any input."""
        prompt_bytes = self.frame.own_bytes(instruction) if self.frame else 0
        return sum(map(len, self._pair)) + len(self._prefix.encode()) + prompt_bytes

    def singles(self, given: Iterable[str | Sequence[int]], room: Room, add_special: bool) -> Iterator[Input]:
        """Token ids get nothing added."""
        for index, one in enumerate(given):
            if not isinstance(one, str):
                yield Input(array("i", one[: room.for_text(index, len(one), 0)]))
            elif self.frame is not None:
                yield self._framed(self.frame, index, [one], room, None)
            else:
                before, after = self._single if add_special else ([], [])
                ids = self._tokenizer.first_tokens(self._prefix + one, room.tokens)
                kept = room.for_text(index, len(ids), len(before) + len(after))
                yield Input(array("i", before + ids[:kept] + after))

    def pairs(self, pairs: Iterable[tuple[str, str]], room: Room, instruction: str | None) -> Iterator[Input]:
        if (frame := self.frame) is None:
            return self._side_by_side(pairs, room)
        return (self._framed(frame, index, pair, room, instruction) for index, pair in enumerate(pairs))

    def _side_by_side(self, pairs: Iterable[tuple[str, str]], room: Room) -> Iterator[Input]:
        @lru_cache(maxsize=1)
        def query_tokens(query: str) -> list[int]:
            return self._tokenizer.first_tokens(self._prefix + query, room.tokens)

        (before, between, after), around = self._pair, sum(map(len, self._pair))
        for index, (query, document) in enumerate(pairs):
            first, second = query_tokens(query), self._tokenizer.first_tokens(document, room.tokens)
            kept = room.for_text(index, len(first) + len(second), around)
            of_first = _share_of_first(len(first), len(second), kept)
            ids = array("i", [*before, *first[:of_first], *between, *second[: kept - of_first], *after])
            start = None if self._second_type is None else len(before) + of_first + self._second_type
            yield Input(ids, start)

    def _framed(
        self, frame: Frame, index: int, texts: Sequence[str], room: Room, instruction: str | None
    ) -> Input:
        """A cut prompt keeps its ending, since the result is read at the last token."""
        # A template makes several copies, so it gets no more of a long text than can matter.
        texts = [text[: self._tokenizer.reach(text, room.tokens)] for text in texts]
        ids = self._tokenizer.first_tokens(frame.around(texts, instruction), room.tokens)
        if not 0 < len(ids) <= room.tokens:
            kept = room.for_text(index, len(ids) - len(frame.ending), len(frame.ending))
            ids = ids[:kept] + frame.ending
        return Input(array("i", ids))


def _share_of_first(first: int, second: int, kept: int) -> int:
    """The longer text loses tokens until both are equally long, as with transformers' "longest_first"."""
    if first <= second:
        return min(first, kept // 2)
    return kept - min(second, kept // 2)
