"""Follows a reply along the earlier text that it copies, across small edits."""

from collections.abc import Iterator, Sequence
from itertools import product

_MOST_SKIPPED = 6  # tokens on either side, to find the text again after an edit
_MOST_REPLACED, _MOST_EDITS = 4, 32  # the tokens of an edit that is remembered, and how many are
_LONGEST_RUN = 32  # as far as it counts after an edit
# Of the source and of the reply, the fewest first.
_SKIPS = sorted(product(range(_MOST_SKIPPED), repeat=2), key=lambda skip: (sum(skip), skip[1]))

_Tokens = tuple[int, ...]


class Alignment:
    def __init__(self) -> None:
        self.run = 0  # tokens that have agreed, of which an edit leaves half
        self._source = self._reply = 0  # up to there
        self._replaced: dict[int, tuple[_Tokens, _Tokens]] = {}  # as when a name changes; by the first token

    def start(self, source: int, reply: int, run: int) -> None:
        self._source, self._reply, self.run = source, reply, run

    def catch_up(self, tokens: Sequence[int]) -> bool:
        """Whether it knows where the last of the tokens came from."""
        while self.run and self._reply < len(tokens):
            length, new = self._becomes(tokens, self._source)
            if tuple(tokens[self._reply : self._reply + len(new)]) == new:
                self.start(self._source + length, self._reply + len(new), self.run + 1)
            elif tokens[self._reply] == tokens[self._source]:
                self._replaced.pop(tokens[self._source], None)
                self.start(self._source + 1, self._reply + 1, self.run + 1)
            elif not self._skip_edit(tokens):
                return False
            if self._source >= self._reply:
                self.run = 0
        return self.run > 0

    def following(self, tokens: Sequence[int], source: int | None = None) -> Iterator[tuple[int, bool]]:
        """The text from `source`, or from where it has got to, without end. True marks an edit."""
        first = at = self._source if source is None else source
        while True:
            length, new = self._becomes(tokens, at)
            is_edited = new != (tokens[at],)
            yield from ((token, is_edited) for token in new)
            # It may reach the end, as in a list that repeats itself.
            at = at + length if at + length < len(tokens) else first

    def _becomes(self, tokens: Sequence[int], at: int) -> tuple[int, _Tokens]:
        old, new = self._replaced.get(tokens[at], ((), ()))
        return (len(old), new) if old and tuple(tokens[at : at + len(old)]) == old else (1, (tokens[at],))

    def _skip_edit(self, tokens: Sequence[int]) -> bool:
        for old, new in _SKIPS:
            source, reply = self._source + old, self._reply + new
            if source < self._reply and reply < len(tokens) and tokens[source] == tokens[reply]:
                if 0 < min(old, new) <= max(old, new) <= _MOST_REPLACED and len(self._replaced) < _MOST_EDITS:
                    edit = tuple(tokens[self._source : source]), tuple(tokens[self._reply : reply])
                    self._replaced[tokens[self._source]] = edit
                self.start(source, reply, min(self.run, _LONGEST_RUN) // 2)
                return True
        if len(tokens) - self._reply >= _MOST_SKIPPED:
            self.run = 0
        return False
