"""Deltas that wait for their client, packed as bytes."""

import sys
from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from xpu_llm.frontend.choice import Delta

_DECODER = msgspec.msgpack.Decoder(Delta)
_MERGED_ENTRIES = 64  # tokens and top logprobs
_TOKEN_BYTES, _TOP_LOGPROB_BYTES = 24, 14  # of a scored token, packed


def scored_bytes(tokens: int, top_logprobs: int) -> int:
    return tokens * (_TOKEN_BYTES + _TOP_LOGPROB_BYTES * top_logprobs)


class Backlog:
    def __init__(self, on_change: Callable[[int], None]) -> None:
        """`on_change` is told by how many bytes it has grown."""
        self._on_change = on_change
        self._packed: deque[bytes] = deque()
        self._last: Delta | None = None  # which later ones are still merged into

    def __bool__(self) -> bool:
        return bool(self._packed)

    def __iter__(self) -> Iterator[Delta]:
        return map(_DECODER.decode, self._packed)

    def append(self, delta: Delta) -> None:
        self._packed.append(packed := msgspec.msgpack.encode(delta))
        self._on_change(sys.getsizeof(packed))

    def merge(self, delta: Delta) -> None:
        """For a reply that is sent whole. The backlog is complete once the last delta has come."""
        if self._last is None:
            self._last = delta
        else:
            self._last.extend(delta)
        last = self._last
        entries = len(last.generated_ids) + sum(1 + len(token.top_logprobs) for token, _ in last.tokens)
        if entries >= _MERGED_ENTRIES or last.finish_reason:
            self._last = None
            self.append(last)

    def popleft(self) -> Delta:
        self._on_change(-sys.getsizeof(packed := self._packed.popleft()))
        return _DECODER.decode(packed)

    def clear(self) -> None:
        size = sum(map(sys.getsizeof, self._packed))
        self._packed.clear()
        self._last = None
        self._on_change(-size)
