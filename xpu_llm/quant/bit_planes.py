"""Codes of 1 to 8 bits in bytes, 32 at a time.

A block holds the codes' low bits, then any others, each as a plane of 1, 2, 4 or 8 bits. In a plane of
w bits, code j lies in byte j % 4w, at bit w * (j // 4w). For 4 and 8 bits that is GGUF's order.
"""

import torch
from torch import Tensor

from xpu_llm.quant.formats import BLOCK_COLUMNS, plane_widths


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From a byte per code along the last dimension."""
    blocks, widths, planes = codes.unflatten(-1, (-1, BLOCK_COLUMNS)), plane_widths(bits), []
    for width, part in zip(widths, split_bits(blocks, bits), strict=True):
        plane, *fields = part.chunk(8 // width, dim=-1)
        for index, field in enumerate(fields, 1):
            plane = torch.add(plane, field, alpha=1 << index * width)
        planes.append(plane)
    return (torch.cat(planes, dim=-1) if len(planes) > 1 else planes[0]).flatten(-2)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    widths = plane_widths(bits)
    planes = packed.unflatten(-1, (-1, 4 * bits)).split([4 * width for width in widths], dim=-1)
    parts = [
        torch.cat([plane >> shift & (1 << width) - 1 for shift in range(0, 8, width)], dim=-1)
        for width, plane in zip(widths, planes, strict=True)
    ]
    return join_bits(parts, bits).flatten(-2)


def repacked_pairs(pairs: Tensor) -> Tensor:
    """From bytes that have the 4-bit codes of two neighbours, the first low."""
    return pack_codes(torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2), 4)


def split_bits(codes: Tensor, bits: int) -> list[Tensor]:
    """Each code's share of each plane."""
    low = plane_widths(bits)[0]
    return [codes] if low == bits else [codes & (1 << low) - 1, codes >> low]


def join_bits(parts: list[Tensor], bits: int) -> Tensor:
    return parts[0] if len(parts) == 1 else parts[0] | parts[1] << plane_widths(bits)[0]
