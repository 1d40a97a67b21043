"""For --load-format dummy: measures a model's speed and memory without downloading it."""

import zlib
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from xpu_llm.memory.table import LOAD_SLICE_ELEMENTS
from xpu_llm.models.checkpoint import StoredTensor
from xpu_llm.quant.codecs import codec
from xpu_llm.spec.formats import FORMATS, WeightFormat
from xpu_llm.spec.sizes import ceil_div


@lru_cache(maxsize=2)
def _random_groups(format: WeightFormat, columns: int) -> Tensor:
    """The canonical bytes of one long row."""
    bound = columns**-0.5  # keeps activations at an ordinary size
    values = torch.empty(1, LOAD_SLICE_ELEMENTS + columns)
    return codec(format).quantize(values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(0)))[
        0
    ]


@dataclass(frozen=True, slots=True)
class _RandomTensor(StoredTensor):
    """Each row is a random stretch of one long row, since quantizing billions of weights takes minutes."""

    seed: int
    columns: int

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        return self.read_as(FORMATS["float32"], rows).view(torch.float32)

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        groups = ceil_div(self.columns, format.group_size or 1)
        size = format.row_bytes(self.columns)
        stretches = _random_groups(format, self.columns).unfold(0, size, size // groups)
        generator = torch.Generator().manual_seed(self.seed + rows.start)
        return stretches.index_select(
            0, torch.randint(len(stretches), (rows.stop - rows.start,), generator=generator)
        )


class RandomCheckpoint:
    def __contains__(self, name: str) -> bool:
        return True

    def has_prefix(self, prefix: str) -> bool:
        return True

    def find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        return _RandomTensor(zlib.crc32(name.encode()), shape[-1] if len(shape) > 1 else 1)
