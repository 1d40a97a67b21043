"""For --load-format dummy: measures a model's speed and memory without downloading it."""

import zlib
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from xpu_llm.base.sizes import LOAD_SLICE_ELEMENTS, ceil_div
from xpu_llm.checkpoint.reader import StoredTensor
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import FORMATS, WeightFormat


@lru_cache(maxsize=2)
def _random_groups(format: WeightFormat, columns: int, bound: float) -> Tensor:
    """The canonical bytes of one long row."""
    generator = torch.Generator().manual_seed(0)
    return codec(format).random(1, LOAD_SLICE_ELEMENTS + columns, bound, generator)[0]


@dataclass(frozen=True, slots=True)
class _RandomTensor(StoredTensor):
    """Each row is a random stretch of one long row, since quantizing billions of weights takes minutes."""

    seed: int
    columns: int
    bound: float

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        return self.read_as(FORMATS["float32"], rows).view(torch.float32)

    def column_scales(self) -> Tensor:
        return torch.ones(self.columns)

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        groups = ceil_div(self.columns, format.group_size or 1)
        size = format.row_bytes(self.columns)
        stretches = _random_groups(format, self.columns, self.bound).unfold(0, size, size // groups)
        generator = torch.Generator().manual_seed(self.seed + rows.start)
        return stretches.index_select(
            0, torch.randint(len(stretches), (rows.stop - rows.start,), generator=generator)
        )


class RandomCheckpoint:
    def __contains__(self, name: str) -> bool:
        return True

    def has_prefix(self, prefix: str) -> bool:
        return True

    def find(self, name: str, shape: tuple[int, ...], either_way: bool = False) -> StoredTensor:
        columns = shape[-1] if len(shape) > 1 else 1
        # Matmuls keep activations at an ordinary size. The embedding outweighs what the layers add, or
        # every token would have much the same state, and so the same experts and the same successor.
        bound = 1 if ".embed" in name else columns**-0.5
        return _RandomTensor(zlib.crc32(name.encode()), columns, bound)
