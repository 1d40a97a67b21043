"""A request as the scheduler sees it: known tokens, and how many of them are computed."""

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Request:
    id: int
    tokens: MutableSequence[int]  # the prompt, then the reply so far
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    scores_prompt: bool = False

    prompt_length: int = field(init=False)
    computed: int = field(default=0, init=False)  # tokens whose keys and values are in the cache
    scored: int = field(default=0, init=False)  # prompt positions whose logits have been used
    reused: int | None = field(default=None, init=False)  # prompt tokens found cached on arrival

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
        return self.scored if self.unscored else len(self.tokens) - 1

    def extend(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            return "stop"
        return "length" if self.tokens_left <= 0 else None
