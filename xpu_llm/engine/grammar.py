"""One reply's place in its grammar, as the tokens that may come next."""

import time
from array import array
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer

from xpu_llm.base.sizes import round_up
from xpu_llm.engine.grammar_trial import brief, noted_bytes, own_memory_bytes, parser_limits
from xpu_llm.ipc.messages import EngineRequest, Vocabulary

# llguidance keeps each state that its lexer has met, and a string with a maxLength brings twenty for each
# character. So a matcher that has gathered so many is built anew, and keeps only those on the reply's path.
_SPARE_STATES = 1024
_MOST_SPARE_STATES = 1 << 16
_STATE_BYTES = 512
# Masks are found in the step loop, so an ambiguous grammar must not take longer than this.
_FREE_SECONDS, _SECONDS_PER_TOKEN = 1.0, 0.02


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """It holds the GIL throughout, so call it while no stream runs."""
    # Without an end token, llguidance makes one up behind the last. Each request brings the real ones.
    described: Any = SimpleNamespace(
        is_tokenizer_wrapper=True,
        tokens=msgspec.msgpack.decode(vocabulary.tokens),
        special_token_ids=vocabulary.special_tokens,
        eos_token_id=None,
        bos_token_id=None,
    )
    # Slices would make masks two to three times as fast, for two and a half times the memory.
    return LLTokenizer(described, slices=[])


@lru_cache(maxsize=8)
def _bits(tokens: frozenset[int]) -> int:
    return sum(1 << token for token in tokens)


class Grammar:
    """After each token `masks` starts with that of the next, unless it `is_complete` or has an `error`."""

    def __init__(self, tokenizer: LLTokenizer, request: EngineRequest, reply: Sequence[int]) -> None:
        """Compiles the request's grammar, without the GIL, and takes up the reply where it stands."""
        self.masks = [b""]  # then one after each draft token; empty while the grammar does not bind yet
        self.grown_bytes = 0  # by looking ahead
        self.is_complete = False
        self.error: str | None = None
        self._tokenizer, self._request, self._text = tokenizer, request, request.grammar or ""
        self._length = 0
        self._matched = array("i")  # the reply since the grammar binds
        self._vocab_size = tokenizer.vocab_size - 1
        self._binds = request.grammar_after is None
        self._spare_states = _SPARE_STATES + noted_bytes(self._text) // _STATE_BYTES
        self._seconds_left = _FREE_SECONDS
        self._ahead = 0  # draft tokens that the matcher has consumed
        self._seconds_ahead, self._can_roll_back = 0.0, True
        self._note(reply)
        self._choose_from(self._start_anew())

    def advance(self, tokens: Sequence[int]) -> None:
        self._roll_back()
        start = time.thread_time()
        if matched := self._note(tokens):
            self._matcher.consume_tokens(matched)
        if self._binds:
            bitmask = self._matcher.compute_bitmask()
            # A full lexer may also show as a token that does not fit.
            self._choose_from(self._start_anew() if self._matcher.is_error() else bitmask)
        self._seconds_left += _SECONDS_PER_TOKEN * len(tokens) - (time.thread_time() - start)
        self._seconds_left = min(self._seconds_left, _FREE_SECONDS)
        if self._seconds_left < 0:
            self.fail("it is so ambiguous or so large that it holds up the other requests.")

    def look_ahead(self, token: int) -> bool:
        """Adds the mask after a draft token, unless that is ruled out or would end the reply."""
        if not self._binds:
            self.masks += [b""] * (token != self._request.grammar_after)
            return token != self._request.grammar_after
        is_allowed = self.masks[-1][token // 8] >> token % 8 & 1 and token not in self._request.stop_tokens
        if not (is_allowed and self._may_look_ahead):
            return False
        start, before = time.thread_time(), own_memory_bytes()
        self._ahead += 1
        self._matcher.consume_token(token)
        allowed, is_complete = self._allowed(self._matcher.compute_bitmask(), self._length + self._ahead)
        self._seconds_ahead += time.thread_time() - start
        self.grown_bytes += max(0, own_memory_bytes() - before)
        if self._matcher.is_error() or is_complete or not allowed:
            return False
        self.masks.append(self._as_mask(allowed))
        return True

    def few_allowed(self, most: int) -> dict[int, bytes]:
        """The tokens that the last mask allows, with their texts, unless they are more than `most`."""
        bits, tokens = int.from_bytes(self.masks[-1], "little"), []
        for _ in range(count if (count := bits.bit_count()) <= most else 0):
            tokens.append(bits.bit_length() - 1)
            bits ^= 1 << tokens[-1]
        return {token: self._tokenizer.decode_bytes([token]) for token in tokens}

    @property
    def _may_look_ahead(self) -> bool:
        is_at_last_mask = self._ahead == len(self.masks) - 1
        return is_at_last_mask and self._can_roll_back and self._seconds_ahead < _SECONDS_PER_TOKEN

    def _roll_back(self) -> None:
        """A user's own grammar may have lexemes that llguidance cannot take back."""
        if self._ahead and not self._matcher.is_error():
            self._can_roll_back = self._matcher.rollback(self._ahead)
        if self._matcher.is_error():
            self._start_anew()
        self._ahead, self._seconds_ahead, self.masks = 0, 0.0, self.masks[:1]

    def _note(self, tokens: Sequence[int]) -> list[int]:
        """Returns those of the reply's new tokens that the grammar must match."""
        before = len(self._matched)
        for token in tokens:
            if self._binds:
                self._matched.append(token)
            self._binds |= token == self._request.grammar_after
        self._length += len(tokens)
        return self._matched[before:].tolist()

    def _start_anew(self) -> bytes:
        """Returns the new matcher's bitmask."""
        path_states = len(self._tokenizer.decode_bytes(self._matched.tolist()))
        while True:
            limits = parser_limits(max_lexer_states=path_states + self._spare_states)
            self._matcher = LLMatcher(self._tokenizer, self._text, log_level=0, limits=limits)
            replayed = all(map(self._matcher.consume_token, self._matched))
            bitmask = self._matcher.compute_bitmask()
            is_full = not replayed or "too many states" in self._matcher.get_error()
            if not is_full or self._spare_states >= _MOST_SPARE_STATES:
                return bitmask
            self._spare_states *= 2

    def _choose_from(self, bitmask: bytes) -> None:
        if self._matcher.is_error():
            self.fail(brief(self._matcher.get_error()))
        elif self._binds:
            allowed, self.is_complete = self._allowed(bitmask, self._length)
            self.masks = [self._as_mask(allowed)]
            if not (allowed or self.is_complete):
                self.fail("NoExtension")

    def _as_mask(self, allowed: int) -> bytes:
        return allowed.to_bytes(round_up(self._vocab_size, 32) // 8, "little")

    def _allowed(self, bitmask: bytes, length: int) -> tuple[int, bool]:
        """As bits, and whether a reply of that length is complete."""
        with_end = int.from_bytes(bitmask, "little")
        may_end, stops = with_end >> self._vocab_size, _bits(self._request.stop_tokens)
        allowed = with_end ^ may_end << self._vocab_size
        # A stop token in the grammar's own text would cut the reply short, so it is the last resort.
        going_on = allowed & ~stops
        if not may_end:
            return going_on or allowed, False
        if going_on:
            return going_on | stops if length >= self._request.min_tokens else going_on, False
        return allowed, True

    def fail(self, cause: str) -> None:
        cause = "no token of this model can continue the reply." if "NoExtension" in cause else cause
        self.is_complete, self.error = False, f"The grammar failed after {self._length} tokens: {cause}"
