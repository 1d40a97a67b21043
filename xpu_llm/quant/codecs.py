"""Each format's canonical bytes: a uint8 tensor of [rows, row bytes], the same on every device.

The integer formats are GGUF's Q4_0 and Q8_0 byte for byte. A last, short group is padded with zeros.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from xpu_llm.spec.formats import SCALE_BYTES, SYM_INT4, SYM_INT8, WeightFormat


class Codec(ABC):
    def __init__(self, format: WeightFormat) -> None:
        self.format = format

    @abstractmethod
    def quantize(self, weight: Tensor) -> Tensor:
        """Canonical bytes from [rows, columns] of any float type."""

    @abstractmethod
    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        """Float32 [rows, columns] from canonical bytes."""


class Float(Codec):
    def quantize(self, weight: Tensor) -> Tensor:
        return weight.to(getattr(torch, self.format.name)).contiguous().view(torch.uint8)

    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        return encoded.view(getattr(torch, self.format.name)).float()


class Grouped(Codec):
    """A weight is its group's scale times a small integer."""

    def quantize(self, weight: Tensor) -> Tensor:
        size = self.format.group_size
        assert size is not None
        if short := -weight.shape[1] % size:
            weight = torch.nn.functional.pad(weight, (0, short))
        groups = weight.to(torch.float32, copy=True).unflatten(1, (-1, size))
        scales = self._scales(groups)
        codes = self._encode(groups.mul_(torch.where(scales == 0, 0, 1 / scales)))
        return self.join(scales.half(), codes)

    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        scales, codes = self.split(encoded)
        return (scales.float() * self._decode(codes)).flatten(1)[:, :columns]

    def split(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Float16 scales [rows, groups, 1] and code bytes [rows, groups, bytes]."""
        groups = encoded.unflatten(1, (-1, self.format.row_bytes(1)))
        return groups[..., :SCALE_BYTES].view(torch.float16), groups[..., SCALE_BYTES:]

    def join(self, scales: Tensor, codes: Tensor) -> Tensor:
        return torch.cat([scales.view(torch.uint8), codes], dim=-1).flatten(1)

    @abstractmethod
    def _scales(self, groups: Tensor) -> Tensor: ...

    @abstractmethod
    def _encode(self, scaled: Tensor) -> Tensor: ...

    @abstractmethod
    def _decode(self, codes: Tensor) -> Tensor: ...


class SymInt4(Grouped):
    """Integers -8..7, stored plus 8. Low nibbles hold a group's first half, high nibbles its second."""

    def _scales(self, groups: Tensor) -> Tensor:
        # The weight of largest size maps to -8, the end of the range that has one step more.
        highest, lowest = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
        extreme = torch.where(highest > -lowest, highest, lowest)
        # Of two with opposite signs the first counts. argmax is slow, so only those groups get it.
        tied = (highest == -lowest).squeeze(-1).nonzero(as_tuple=True)
        extreme[tied] = groups[tied].gather(-1, groups[tied].abs().argmax(-1, keepdim=True))
        return extreme / -8

    def _encode(self, scaled: Tensor) -> Tensor:
        # By way of int16, which torch converts with vector instructions.
        low, high = scaled.add_(8.5).clamp_(max=15).to(torch.int16).to(torch.uint8).chunk(2, dim=-1)
        return torch.add(low, high, alpha=16)

    def _decode(self, codes: Tensor) -> Tensor:
        return torch.cat([codes & 15, codes >> 4], dim=-1).float() - 8


class SymInt8(Grouped):
    """Integers -127..127 in two's complement."""

    def _scales(self, groups: Tensor) -> Tensor:
        return groups.abs().amax(-1, keepdim=True) / 127

    def _encode(self, scaled: Tensor) -> Tensor:
        # Halves round away from zero. Adding 0.5 itself would also lift the float just below it.
        below_half = torch.tensor(0.5 - 2**-25)
        return scaled.add_(below_half.copysign(scaled)).to(torch.int16).to(torch.int8).view(torch.uint8)

    def _decode(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()


_GROUPED: dict[str, type[Codec]] = {SYM_INT4.name: SymInt4, SYM_INT8.name: SymInt8}


def codec(format: WeightFormat) -> Codec:
    return Float(format) if format.group_size is None else _GROUPED[format.name](format)
