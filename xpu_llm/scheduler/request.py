"""A request as the scheduler sees it: known tokens, and how many of them are computed."""

from array import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal

from xpu_llm.scheduler.step_plan import Blocks

FinishReason = Literal["stop", "length"]


@dataclass(eq=False, slots=True)
class Request:
    id: int
    tokens: MutableSequence[int]  # the prompt, then the reply so far
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    scores_prompt: bool = False
    is_held: bool = False  # not ready to run; it keeps its place, and others may pass it meanwhile
    cache_salt: bytes = b""  # requests share a prefix only if theirs are equal
    parent: int | None = None  # the same for all choices of one client's request
    images: Sequence[tuple[int, bytes]] = ()  # where each begins, and what the tokens do not say of it
    spans: Sequence[range] = ()  # whose tokens see each other, and so must be computed in one step
    reads_all: bool = False  # it needs the hidden state at every position

    is_low_priority: bool = field(default=False, init=False)  # while an older choice of its parent is open
    prompt_length: int = field(init=False)
    computed: int = field(default=0, init=False)  # tokens whose keys and values are in the cache
    scored: int = field(default=0, init=False)  # prompt positions whose logits have been used
    reused: int | None = field(default=None, init=False)  # prompt tokens found cached on arrival
    swapped: int = field(default=0, init=False)  # tokens that are in the swap space, while it waits
    shared: int = field(default=0, init=False)  # leading tokens that an earlier request had too
    is_long: bool = field(default=False, init=False)  # beyond longrope's short context
    # Its latest row's blocks, which serve every row that ends before `settled` tokens.
    blocks: tuple[Blocks, ...] = field(default=(), init=False)
    settled: int = field(default=0, init=False)
    _digests: list[bytes] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def resume(self, reply: Sequence[int], scored: int) -> None:
        """Takes over what an earlier engine has done."""
        self.tokens.extend(reply)
        self.scored = scored

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.max_tokens - len(self.tokens)

    @property
    def unscored(self) -> range:
        """Positions whose logits are still needed to score the prompt token after them."""
        return range(self.scored, self.prompt_length - 1 if self.scores_prompt else 0)

    @property
    def reusable(self) -> int:
        """So many leading tokens need no logits, and may therefore come from the cache."""
        return self.scored if self.unscored or self.reads_all else len(self.tokens) - 1

    def outside_spans(self, tokens: int) -> int:
        """The most tokens, up to so many, at which a step may end."""
        return next((span.start for span in self.spans if span.start < tokens < span.stop), tokens)

    def digest(self, block: int, block_size: int) -> bytes:
        """Of all tokens up to that block's end."""
        while len(self._digests) <= block:
            start = len(self._digests) * block_size
            content = array("i", self.tokens[start : start + block_size]).tobytes()
            content += b"".join(mark for at, mark in self.images if start <= at < start + block_size)
            before = self._digests[-1] if self._digests else bytes([self.is_long]) + self.cache_salt
            # Cryptographic, since a collision would hand one user another's context.
            self._digests.append(blake2b(before + content, digest_size=32).digest())
        return self._digests[block]

    def become_long(self) -> None:
        """All of its keys change, so nothing that was computed holds."""
        self.is_long, self.computed, self.swapped, self.settled, self._digests = True, 0, 0, 0, []

    def extend(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.prompt_length + self.max_tokens else None
