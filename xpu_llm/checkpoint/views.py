"""Stored tensors whose rows are not in the order in which the engine holds them."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from xpu_llm.checkpoint.names import Source
from xpu_llm.checkpoint.reader import FileTensor, StoredTensor, TransposedExperts
from xpu_llm.quant.formats import WeightFormat


def as_held(stored: StoredTensor, source: Source, is_vector: bool) -> StoredTensor:
    if isinstance(stored, FileTensor) and is_vector:
        stored = replace(stored, shape=(math.prod(stored.shape),))
    elif isinstance(stored, FileTensor) and source.is_turned and source.shape[1] == source.shape[2]:
        stored = TransposedExperts(stored)  # any other shape has told the checkpoint so
    return stored if source.parity is None else _EveryOther(stored, source.parity)


@dataclass(frozen=True, slots=True)
class _EveryOther(StoredTensor):
    whole: StoredTensor
    parity: int

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        return self.whole.read(slice(2 * rows.start, 2 * rows.stop), buffer)[self.parity :: 2]

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        if not format.is_only_stored:  # so that no row is quantized in vain
            return StoredTensor.read_as(self, format, rows, buffer)
        return self.whole.read_as(format, slice(2 * rows.start, 2 * rows.stop), buffer)[
            self.parity :: 2
        ].contiguous()


@dataclass(frozen=True, slots=True)
class Transposed(StoredTensor):
    """Some rows of a stored tensor, as columns."""

    whole: StoredTensor
    rows: slice

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        return self.whole.read(self.rows, buffer)[:, rows].T
