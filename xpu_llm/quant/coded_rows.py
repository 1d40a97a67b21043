"""Rows as another tool quantized them, and the canonical bytes that keep their codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xpu_llm.quant.bit_planes import pack_codes
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import WeightFormat


@dataclass(frozen=True)
class CodedRows:
    """A weight is its group's scale times its level: the code less a zero point, or a format's level."""

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]
    group_size: int
    levels: Tensor | WeightFormat  # zero points like `scales`, or whose levels the codes pick

    def values(self) -> Tensor:
        groups = torch.arange(self.codes.shape[1]) // self.group_size
        if isinstance(self.levels, WeightFormat):
            levels = grouped_codec(self.levels).levels[self.codes.int()]
        else:
            levels = self.codes.float().sub_(self.levels[:, groups])
        return levels.mul_(self.scales[:, groups])

    def encoded(self, format: WeightFormat) -> Tensor:
        """Each of the format's groups must lie within one of these, and its codes must have room for them."""
        size, columns = format.group_size, self.codes.shape[1]
        assert size is not None
        groups = torch.arange(0, columns, size) // self.group_size
        header = self.scales[:, groups, None].half()
        codes = torch.nn.functional.pad(self.codes, (0, -columns % size)).unflatten(1, (-1, size))
        if isinstance(self.levels, Tensor):
            zeros = self.levels[:, groups, None]
            if format.has_minimum:
                header = torch.cat([header, (-header.float() * zeros).half()], dim=-1)
            else:  # bytes wrap around, which makes 8-bit codes signed
                middle = 0 if format.bits == 8 else 1 << format.bits - 1
                codes = codes + middle - zeros
                codes.flatten(1)[:, columns:] = middle
        return grouped_codec(format).join(header, pack_codes(codes, format.bits))
