"""Keeps a load's converted matrices in a cache file, so that the next load only reads them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xpu_llm.base.weights_cache import WeightsCache

if TYPE_CHECKING:
    from xpu_llm.models.loader import Part


class CachedStrips:
    """A record has the canonical bytes of one strip. They must be asked for in the order of the parts."""

    def __init__(
        self, cache: WeightsCache, parts: Sequence["Part"], settings: object, stamps: object, ranks: int
    ) -> None:
        """`settings` and `stamps` are whatever else their bytes depend on."""
        self._cache, self._parts = cache, {id(part) for part in parts}
        self._file = cache.open("weights", (settings, _layout(parts)), stamps)
        self._is_writing = not self._file.is_open and cache.begin(
            self._file, self._file.bytes_for(_strip_sizes(parts)), ranks
        )

    @property
    def is_reading(self) -> bool:
        return self._file.is_open and not self._is_writing

    def encoded(self, part: "Part", rows: slice, convert: Callable[[], Tensor]) -> Tensor:
        if id(part) not in self._parts or not self._file.is_open:
            return convert()
        if self.is_reading:
            if (record := self._file.read_next(_strip_bytes(part, rows))) is not None:
                return torch.frombuffer(record, dtype=torch.uint8).view(rows.stop - rows.start, -1)
            self._file.discard()
            return convert()
        encoded = convert()
        try:
            self._file.append(encoded.contiguous().flatten().numpy().data)
        except OSError:  # the disk is full after all
            self._file.discard()
        return encoded

    def finish(self) -> None:
        """Only once it is certain that the source did not change while it was read."""
        self._file.finish()
        self._file.close()
        self._cache.mark_used()


def _layout(parts: Sequence["Part"]) -> str:
    """What each strip is made from. Which memory holds it makes no difference."""
    layout = hashlib.sha256()
    for part in parts:
        weight = part.weight
        own = weight.buffer_name, weight.format, weight.columns, weight.is_permuted, part.name
        layout.update(repr((own, part.source, part.whole_expert, part.held, part.columns)).encode())
    return layout.hexdigest()


def _strip_bytes(part: "Part", rows: slice) -> int:
    assert part.weight.format is not None
    return part.weight.format.matrix_bytes(rows.stop - rows.start, part.weight.columns)


def _strip_sizes(parts: Sequence["Part"]) -> Iterator[int]:
    return (_strip_bytes(part, rows) for part in parts for _, rows in part.strips(part.source))
