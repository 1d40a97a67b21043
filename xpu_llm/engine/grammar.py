"""One reply's place in its grammar, as the tokens that may come next."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer

from xpu_llm.engine.grammar_trial import LIMITS, brief
from xpu_llm.engine.messages import Job, Vocabulary
from xpu_llm.spec.sizes import round_up


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """It holds the GIL throughout, so call it while no stream runs."""
    # Without an end token, llguidance makes one up behind the last. Each job brings the real ones.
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
    """After each token there is a `mask` for the next, unless it `is_complete` or has an `error`."""

    def __init__(self, tokenizer: LLTokenizer, job: Job, reply: Sequence[int]) -> None:
        """Compiles the job's grammar, without the GIL, and takes up the reply where it stands."""
        assert job.grammar is not None
        self.mask = b""  # also while the grammar does not bind yet
        self.is_complete = False
        self.error: str | None = None
        self._job, self._length = job, 0
        self._vocab_size = tokenizer.vocab_size - 1
        self._binds = job.grammar_after is None
        self._matcher = LLMatcher(tokenizer, job.grammar, log_level=0, limits=LIMITS)
        self.advance(reply)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._binds:
                self._matcher.consume_token(token)
            self._binds |= token == self._job.grammar_after
        self._length += len(tokens)
        if self._binds:
            self._find_mask()
        if self._matcher.is_error():
            self._fail(brief(self._matcher.get_error()))

    def _find_mask(self) -> None:
        with_end = int.from_bytes(self._matcher.compute_bitmask(), "little")
        may_end, stops = with_end >> self._vocab_size, _bits(self._job.stop_tokens)
        allowed = with_end ^ may_end << self._vocab_size
        # A stop token in the grammar's own text would cut the reply short, so it is the last resort.
        going_on = allowed & ~stops
        if not may_end:
            allowed = going_on or allowed
        elif going_on:
            allowed = going_on | stops if self._length >= self._job.min_tokens else going_on
        else:
            self.is_complete = True
        self.mask = allowed.to_bytes(round_up(self._vocab_size, 32) // 8, "little")
        if not (allowed or may_end):
            self._fail("NoExtension")

    def _fail(self, cause: str) -> None:
        cause = "no token of this model can continue the reply." if "NoExtension" in cause else cause
        self.is_complete, self.error = False, f"The grammar failed after {self._length} tokens: {cause}"
