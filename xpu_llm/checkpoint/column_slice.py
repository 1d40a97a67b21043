"""Some columns of a stored tensor, as a rank holds of a matrix that is cut by columns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xpu_llm.base.sizes import ceil_div
from xpu_llm.checkpoint.reader import StoredTensor
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.stored_formats import in_small_groups


@dataclass(frozen=True, slots=True)
class ColumnSlice(StoredTensor):
    whole: StoredTensor
    columns: range
    coded_as: WeightFormat | None  # if the whole has codes that should be kept

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        return self.whole.read(rows, buffer)[:, self.columns.start : self.columns.stop]

    def column_scales(self) -> Tensor | None:
        scales = self.whole.column_scales()
        return None if scales is None else scales[self.columns.start : self.columns.stop]

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        coded, size = self.coded_as, format.group_size
        if coded and coded.super_block and (format.super_block or format == in_small_groups(coded)):
            coded = format  # which the whole gives by itself
        if coded is None or size is None or coded.in_groups_of(size) != format or self.columns.start % size:
            return StoredTensor.read_as(self, format, rows, buffer)
        assert coded.group_size is not None
        header, packed = grouped_codec(coded).split(self.whole.read_as(coded, rows, buffer))
        # Codes are packed in blocks of the smallest group, so a group divides where its bytes do.
        pieces = coded.group_size // size
        groups = torch.arange(self.columns.start // size, ceil_div(self.columns.stop, size))
        codes = packed.unflatten(-1, (pieces, -1)).flatten(1, 2)[:, groups]
        return grouped_codec(format).join(header[:, groups // pieces], codes)
