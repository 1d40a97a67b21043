"""Turns rows of GGUF's blocks, as uint8 [rows, row bytes], into floats or canonical bytes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from xpu_llm.quant.bit_planes import pack_codes, unpack_codes
from xpu_llm.quant.codecs import codec, grouped_codec
from xpu_llm.quant.formats import BLOCK_COLUMNS, WeightFormat
from xpu_llm.quant.gguf.types import TensorType

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CANONICAL = ("Q4_0", "Q4_1", "Q8_0")  # byte for byte


@dataclass(frozen=True)
class _Groups:
    """A weight is its group's scale times its code less `zero`, plus any minimum."""

    codes: Tensor  # uint8 [.., group size]
    scales: Tensor  # float32 [.., 1]
    minimums: Tensor | None = None
    zero: int = 0

    def values(self) -> Tensor:
        values = self.codes.float().sub_(self.zero).mul_(self.scales)
        return values if self.minimums is None else values.add_(self.minimums)


def block_values(type: TensorType, rows: Tensor) -> Tensor:
    """Exactly what the blocks stand for. Floats keep their type."""
    if type.scheme is None:
        return rows.view(_FLOATS[type.name])
    if type.name in _CANONICAL:
        return codec(type.scheme.format).dequantize(rows, rows.shape[1] // type.block_bytes * BLOCK_COLUMNS)
    return _groups(type, rows).values().view(len(rows), -1)


def blocks_as(format: WeightFormat, type: TensorType, rows: Tensor) -> Tensor:
    """In the type's own format the codes are kept, except Q6_K's."""
    if type.scheme is None or format != type.scheme.format:
        return codec(format).quantize(block_values(type, rows))
    if type.name in _CANONICAL:
        return rows
    groups = _groups(type, rows)
    if type.scheme.is_converted:
        header, codes = _in_eight_bits(groups)
    else:
        minimums = [] if groups.minimums is None else [groups.minimums]
        header, codes = torch.cat([groups.scales, *minimums], dim=-1).half(), groups.codes
    header, codes = header.view(len(rows), -1, header.shape[-1]), codes.view(len(rows), -1, BLOCK_COLUMNS)
    return grouped_codec(format).join(header, pack_codes(codes, format.bits))


def has_finite_scales(type: TensorType, rows: Tensor) -> bool:
    if type.scheme is None:
        return True
    halves = rows.view(-1, type.block_bytes).view(torch.float16)
    scales = halves[:, -1:] if type.name == "Q6_K" else halves[:, : 1 + type.scheme.format.has_minimum]
    return bool(scales.isfinite().all())


def _in_eight_bits(groups: _Groups) -> tuple[Tensor, Tensor]:
    """Two groups of 6-bit codes become one. A quarter of the larger scale keeps that one's values."""
    first, second = groups.scales.view(-1, 2).split(1, dim=1)
    header = (torch.where(first.abs() >= second.abs(), first, second) / 4).half()
    inverse = torch.where(header == 0, 0, 1 / header.float())
    codes = groups.values().view(-1, BLOCK_COLUMNS).mul_(inverse).round_().clamp_(-128, 127)
    return header, codes.to(torch.int16).to(torch.uint8)


def _groups(type: TensorType, rows: Tensor) -> _Groups:
    return _READERS[type.name](rows.view(-1, type.block_bytes))


def _halves(data: Tensor) -> Tensor:
    return data.view(torch.float16).float()


def _fields(data: Tensor, width: int) -> Tensor:
    """Each byte's fields of `width` bits, lowest first, along a new axis before the last."""
    return torch.stack([data >> shift & (1 << width) - 1 for shift in range(0, 8, width)], dim=-2)


def _five_bit_codes(data: Tensor) -> Tensor:
    high, low = data.split([4, 16], dim=1)
    return unpack_codes(low, 4) | _fields(high, 1).mT.flatten(1) << 4


def _q5_0(blocks: Tensor) -> _Groups:
    return _Groups(_five_bit_codes(blocks[:, 2:]), _halves(blocks[:, :2]), zero=16)


def _q5_1(blocks: Tensor) -> _Groups:
    return _Groups(_five_bit_codes(blocks[:, 4:]), _halves(blocks[:, :2]), _halves(blocks[:, 2:4]))


def _q4_k_or_q5_k(blocks: Tensor) -> _Groups:
    """Eight groups. Each has 6-bit multiples of the block's two steps as its scale and its minimum."""
    steps, early, late, high, low = blocks.split([4, 8, 4, blocks.shape[1] - 144, 128], dim=1)
    # The first four groups' multiples have a byte each, whose top bits belong to the last four's.
    early = early.unflatten(1, (2, 4))
    multiples = torch.cat([early & 63, _fields(late, 4) | early >> 6 << 4], dim=2)
    scales, depths = (multiples * _halves(steps)[..., None])[..., None].unbind(1)
    codes = _fields(low.unflatten(1, (4, 32)), 4).flatten(1, 2)
    return _Groups(codes | _fields(high, 1) << 4 if high.numel() else codes, scales, -depths)


def _q6_k(blocks: Tensor) -> _Groups:
    """Sixteen groups, each with a signed multiple of the block's step as its scale."""
    low, high, multiples, step = blocks.split([128, 64, 16, 2], dim=1)
    low, high = _fields(low.unflatten(1, (2, 64)), 4), _fields(high.unflatten(1, (2, 32)), 2)
    codes = low.view(-1, 16, 16) | high.view(-1, 16, 16) << 4
    return _Groups(codes, (multiples.view(torch.int8) * _halves(step))[..., None], zero=32)


_READERS: dict[str, Callable[[Tensor], _Groups]] = {
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k_or_q5_k,
    "Q5_K": _q4_k_or_q5_k,
    "Q6_K": _q6_k,
}
