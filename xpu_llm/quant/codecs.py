"""Each format's canonical bytes: a uint8 tensor of [rows, row bytes], the same on every device.

Saved models hold these bytes, so they must never change. A group is its float16 scale, its float16
minimum if the format has one, and its codes as bit_planes.py packs them. A last, short group is padded
with zeros. super_blocks.py has the formats with more in their header.
"""

from abc import ABC, abstractmethod
from functools import cache, cached_property

import torch
from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import round_up
from xpu_llm.quant import levels, super_blocks
from xpu_llm.quant.bit_planes import pack_codes, unpack_codes
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.hadamard import hadamard
from xpu_llm.quant.stored_formats import in_small_groups


class Codec(ABC):
    def __init__(self, format: WeightFormat) -> None:
        self.format = format

    @abstractmethod
    def quantize(self, weight: Tensor) -> Tensor:
        """Canonical bytes from [rows, columns] of any float type."""

    @abstractmethod
    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        """Float32 [rows, columns] from canonical bytes."""

    def random(
        self, rows: int, columns: int, bound: float, generator: torch.Generator | None = None
    ) -> Tensor:
        """Canonical bytes of weights about as large as those drawn evenly between -bound and bound."""
        return self.quantize(torch.empty(rows, columns).uniform_(-bound, bound, generator=generator))


class Float(Codec):
    def quantize(self, weight: Tensor) -> Tensor:
        return weight.to(getattr(torch, self.format.name)).contiguous().view(torch.uint8)

    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        return encoded.view(getattr(torch, self.format.name)).float()


class Grouped(Codec):
    """A weight is its group's scale times its code's level, plus the group's minimum if there is one."""

    def quantize(self, weight: Tensor) -> Tensor:
        size = self.format.group_size
        assert size is not None
        if short := -weight.shape[1] % size:
            weight = torch.nn.functional.pad(weight, (0, short))
        groups = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        header, codes = self._encode(groups.unflatten(1, (-1, size)))
        return self.join(header.half(), pack_codes(codes, self.format.bits))

    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        header, packed = self.split(encoded)
        codes = unpack_codes(packed, self.format.bits)
        values = self.levels.index_select(0, codes.flatten().int()).view(codes.shape).mul_(header[..., :1])
        if self.format.has_minimum:
            values += header[..., 1:]
        return values.flatten(1)[:, :columns]

    def split(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Float16 headers [rows, groups, 1 or 2] and packed codes [rows, groups, bytes]."""
        groups, size = encoded.unflatten(1, (-1, self.format.row_bytes(1))), self.format.group_bytes
        return groups[..., :size].view(torch.float16), groups[..., size:]

    def join(self, header: Tensor, packed: Tensor) -> Tensor:
        return torch.cat([header.view(torch.uint8), packed], dim=-1).flatten(1)

    @cached_property
    def levels(self) -> Tensor:
        """Float32, by code."""
        with torch.inference_mode(False):  # it outlives its first caller's mode
            return self._decode(torch.arange(1 << self.format.bits, device="cpu").to(torch.uint8))

    @abstractmethod
    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Headers, and a byte per code. It may overwrite `groups`."""

    @abstractmethod
    def _decode(self, codes: Tensor) -> Tensor: ...


def _divided(groups: Tensor, scales: Tensor) -> Tensor:
    return groups.mul_(torch.where(scales == 0, 0, 1 / scales))


def _largest(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True)


def _truncated(values: Tensor) -> Tensor:
    # By way of int16, which torch converts with vector instructions.
    return values.to(torch.int16).to(torch.uint8)


class SymmetricInteger(Grouped):
    """GGUF's Q4_0 and Q5_0. The middle code is zero."""

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        # The weight of largest size maps to the negative end of the range, which has one step more.
        highest, lowest = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
        extreme = torch.where(highest > -lowest, highest, lowest)
        # Of two with opposite signs the first counts. argmax is slow, so only those groups get it.
        tied = (highest == -lowest).squeeze(-1).nonzero(as_tuple=True)
        extreme[tied] = groups[tied].gather(-1, groups[tied].abs().argmax(-1, keepdim=True))
        middle = 1 << self.format.bits - 1
        scales = extreme / -middle
        return scales, _truncated(_divided(groups, scales).add_(middle + 0.5).clamp_(0, 2 * middle - 1))

    def _decode(self, codes: Tensor) -> Tensor:
        return codes.float() - (1 << self.format.bits - 1)


class AsymmetricInteger(Grouped):
    """GGUF's Q4_1 and Q5_1."""

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        lowest, top = groups.amin(-1, keepdim=True), (1 << self.format.bits) - 1
        scales = (groups.amax(-1, keepdim=True) - lowest) / top
        codes = _truncated(_divided(groups.sub_(lowest), scales).add_(0.5).clamp_(0, top))
        return torch.cat([scales, lowest], dim=-1), codes

    def _decode(self, codes: Tensor) -> Tensor:
        return codes.float()


class SignedByte(Grouped):
    """GGUF's Q8_0: -127..127 in two's complement."""

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        scaled = _divided(groups, scales := _largest(groups) / 127)
        # Halves round away from zero. Adding 0.5 itself would also lift the float just below it.
        return scales, _truncated(scaled.add_(scaled.new_tensor(0.5 - 2**-25).copysign(scaled)))

    def _decode(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()


class Table(Grouped):
    """The scale is the group's largest size, and each weight takes the nearest level."""

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        scales = _largest(groups)
        return scales, self._nearest(_divided(groups, scales))

    def _nearest(self, scaled: Tensor) -> Tensor:
        ordered, codes = self.levels.sort(stable=True)
        # A pass per boundary in floats is several times faster than torch.bucketize.
        found, above = torch.full_like(scaled, int(codes[0])), torch.empty_like(scaled)
        boundaries = (ordered[1:] + ordered[:-1]) / 2
        for boundary, change in zip(boundaries.tolist(), codes.diff().tolist(), strict=True):
            found.add_(torch.gt(scaled, boundary, out=above), alpha=change)
        return _truncated(found)

    def _decode(self, codes: Tensor) -> Tensor:
        return torch.tensor(self.format.levels, dtype=torch.float32, device="cpu")[codes.int()]


class Rotated(Grouped):
    """A group's levels are its Hadamard transform, so those of its padding count too."""

    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        size = self.format.group_size
        assert size is not None
        groups = super().dequantize(encoded, round_up(columns, size)).unflatten(1, (-1, size))
        return hadamard(groups).flatten(1)[:, :columns]

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        groups = hadamard(groups)
        scales = groups.square().mean(-1, keepdim=True).sqrt() * levels.ROTATED_STEPS[self.format.bits]
        scales = scales.half().float()
        return scales, self.nearest(_divided(groups, scales))

    def nearest(self, scaled: Tensor) -> Tensor:
        """The even codes lie two apart, and so do the odd ones."""
        most = (1 << self.format.bits) - 2
        steps = [scaled - self.format.levels[first] for first in (0, 1)]
        even, odd = (step.div(2).round_().mul_(2).clamp_(0, most) for step in steps)
        return _truncated(torch.where((steps[0] - even).abs() <= (steps[1] - odd).abs(), even, odd + 1))

    def _decode(self, codes: Tensor) -> Tensor:
        return torch.tensor(self.format.levels, dtype=torch.float32, device="cpu")[codes.int()]


class Mxfp4(Table):
    """The header's two bytes are the exponents of the group's two blocks."""

    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        header, packed = self.split(encoded)
        blocks = self.levels[unpack_codes(packed, self.format.bits).int()].unflatten(-1, (2, -1))
        return torch.mul(blocks, byte_scales(header).unsqueeze(-1)).flatten(1)[:, :columns]

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        blocks = groups.unflatten(-1, (2, -1))
        # The largest size keeps its exponent, which is that of the level 4.
        exponents = _largest(blocks).view(torch.int32) >> 23 & 0xFF
        exponents = torch.where(exponents == 0xFF, exponents, (exponents - 2).clamp(min=0))
        codes = self._nearest(_divided(blocks, (exponents << 23).view(torch.float32)))
        return exponents.squeeze(-1).to(torch.uint8).view(torch.float16), codes.flatten(-2)


def mxfp4_groups(exponents: Tensor, packed: Tensor) -> Tensor:
    """Canonical bytes from [rows, blocks, 1] and [rows, blocks, 16]. An odd last block gets one of zeros."""
    lacking = exponents.shape[1] % 2
    pairs = (torch.nn.functional.pad(part, (0, 0, 0, lacking)) for part in (exponents, packed))
    return torch.cat([part.unflatten(1, (-1, 2)).flatten(2) for part in pairs], dim=2).flatten(1)


def byte_scales(header: Tensor) -> Tensor:
    """Float32, two for each of the header's entries."""
    pairs = header.view(torch.int16).int()
    return (torch.stack([pairs & 0xFF, pairs >> 8 & 0xFF], dim=-1).flatten(-2) << 23).view(torch.float32)


class Float6(Grouped):
    """E2M3: a sign, then one of the 32nds 0 to 15, 16 to 30 in twos, and 32 to 60 in fours."""

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        scales = (_largest(groups) * (32 / 60)).half().float()
        sizes = _divided(groups, scales).abs().mul_(32)
        codes = sizes.minimum(sizes / 2 + 8).minimum(sizes / 4 + 16).round_().clamp_(max=31)
        return scales, _truncated(codes.add_(groups.lt_(0), alpha=32))

    def _decode(self, codes: Tensor) -> Tensor:
        steps = (codes & 31).float()
        sizes = steps.maximum(2 * steps - 16).maximum(4 * steps - 64) / 32
        return torch.where(codes < 32, sizes, -sizes)


class Float8(Grouped):
    """torch's 8-bit floats, over the power of two that makes the largest 1.75: so scales suit float16."""

    def __init__(self, format: WeightFormat) -> None:
        super().__init__(format)
        self._dtype = torch.float8_e4m3fn if format.exponent_bits == 4 else torch.float8_e5m2
        self._most = torch.finfo(self._dtype).max

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        scales = (_largest(groups) / 1.75).half().float()
        scaled = _divided(groups, scales).mul_(self._most / 1.75).clamp_(-self._most, self._most)
        return scales, scaled.to(self._dtype).view(torch.uint8)

    def _decode(self, codes: Tensor) -> Tensor:
        return codes.view(self._dtype).float() * (1.75 / self._most)


class SuperBlocks(Grouped):
    """They are only read: making them well takes a search."""

    def dequantize(self, encoded: Tensor, columns: int) -> Tensor:
        return super_blocks.values(self.format, *self.split(encoded))[:, :columns]

    def random(
        self, rows: int, columns: int, bound: float, generator: torch.Generator | None = None
    ) -> Tensor:
        shape, format = (rows, self.format.row_bytes(columns)), self.format
        encoded = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        header, _ = self.split(encoded)
        if format.super_block and format.super_block.scales == "e4m3":
            header[..., 1:].view(torch.uint8).bitwise_and_(0x17).bitwise_or_(0x60)
        steps = header[..., : 1 + format.has_minimum].fill_(1)
        steps[..., 1:] = ((1 << format.bits) - 1) / 2
        steps *= bound / self.dequantize(encoded[:1], columns).square().mean().mul(3).sqrt()
        steps *= torch.empty(steps.shape).uniform_(0.75, 1.25, generator=generator)
        return encoded

    @cached_property
    def levels(self) -> Tensor:
        return super_blocks.levels_on(self.format)

    def _encode(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        raise InputError(f"Weights cannot be converted to {self.format.name}, only read in it.")

    def _decode(self, codes: Tensor) -> Tensor:
        return self.levels[codes.int()]


def converted(encoded: Tensor, format: WeightFormat, wanted: WeightFormat, columns: int) -> Tensor:
    """Canonical bytes in another format, with their codes where it has room for them."""
    if wanted == format:
        return encoded
    if not (format.super_block and wanted.has_minimum and wanted == in_small_groups(format)):
        return codec(wanted).quantize(codec(format).dequantize(encoded, columns))
    codes, scales, minimums = super_blocks.decode(format, *grouped_codec(format).split(encoded))
    assert minimums is not None
    header = torch.cat([scales, minimums], dim=-1).half().view(len(encoded), -1, 2)
    return grouped_codec(wanted).join(header, pack_codes(codes.flatten(1, 3), format.bits))


@cache
def codec(format: WeightFormat) -> Codec:
    return Float(format) if format.group_size is None else grouped_codec(format)


@cache
def grouped_codec(format: WeightFormat) -> Grouped:
    if format.super_block:
        return SuperBlocks(format)
    if format.is_rotated:
        return Rotated(format)
    if format.levels:
        return Mxfp4(format) if format.has_byte_scales else Table(format)
    if format.exponent_bits:
        return Float8(format) if format.bits == 8 else Float6(format)
    if format.has_minimum:
        return AsymmetricInteger(format)
    return SignedByte(format) if format.bits == 8 else SymmetricInteger(format)
