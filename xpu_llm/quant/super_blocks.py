"""The canonical bytes of the formats with super-blocks, which all kernels read.

A weight is step * scale * level / divisor, less any second step times a minimum. A group is:

- its float16 step, and the second one if the format has a minimum;
- a field for each block of 32 columns, as one little-endian string of bits;
- each block's `bits` words.

From its lowest bit on, a field has the scale of each of the block's parts, then any minimums, the high bits
of any grid indices, and any deltas.

Without a grid, the words are the codes as bit_planes.py packs them. With one, they are the indices' low
bytes, and then, unless there are deltas, the signs as a plane of one bit. A code is the number of the grid's
size, plus 8 for a sign or a delta. Where every eighth sign is a parity, its place holds one of the field's
top four bits.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpu_llm.quant.bit_planes import pack_codes, unpack_codes
from xpu_llm.quant.formats import BLOCK_COLUMNS, WeightFormat

SIGN = 8
_CPU = torch.device("cpu")


class Blocks(NamedTuple):
    """Each is [.., block, part, column or 1]."""

    codes: Tensor
    scales: Tensor
    minimums: Tensor | None


@cache
def levels_on(format: WeightFormat, device: torch.device = _CPU) -> Tensor:
    """Float32, by code."""
    zero = 0 if format.has_minimum else 1 << format.bits - 1
    with torch.inference_mode(False):  # it outlives its first caller's mode
        levels = format.levels or range(-zero, (1 << format.bits) - zero)
        return torch.tensor(levels, dtype=torch.float32, device=device)


@cache
def grid_codes(format: WeightFormat) -> np.ndarray:
    """[index, column]"""
    import gguf  # which few runs need

    kind = getattr(gguf.quants, format.name)
    kind.init_grid()
    return np.asarray(np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)))


@cache
def grid_on(format: WeightFormat, device: torch.device = _CPU) -> Tensor:
    """Int16, by index, with the even columns in the low byte. A spare one lets any be read as a word."""
    columns = (codes := grid_codes(format)).shape[1]
    entries = (codes << _shifts_in_entry(torch.arange(columns, device=_CPU), columns).numpy()).sum(1)
    with torch.inference_mode(False):
        return torch.tensor(np.append(entries, 0).astype(np.int16), device=device)


def _shifts_in_entry(column: Tensor, columns: int) -> Tensor:
    return column % 2 * 8 + column // 2 * (16 // columns)


def join_fields(format: WeightFormat, steps: Tensor, fields: Tensor) -> Tensor:
    """The header, from steps [.., 1 or 2] and int32 fields [.., block]."""
    bits = np.unpackbits(
        fields.contiguous().numpy()[..., None].view(np.uint8), -1, format.field_bits, "little"
    )
    string = np.packbits(bits.reshape(*bits.shape[:-2], -1), -1, "little")
    return torch.cat([steps.view(torch.uint8), torch.from_numpy(string)], dim=-1)


def sign_plane(signs: Tensor) -> Tensor:
    """From four bytes that each have the signs of eight columns."""
    bits = np.unpackbits(signs.contiguous().numpy(), -1, bitorder="little")
    return pack_codes(torch.from_numpy(bits), 1)


def decode(format: WeightFormat, header: Tensor, packed: Tensor) -> Blocks:
    """From float16 [.., group, half] and uint8 [.., group, byte], on their device."""
    block, words = format.super_block, packed.unflatten(-1, (-1, 4 * format.bits))
    assert block is not None
    steps = 1 + format.has_minimum
    fields = _fields(header[..., steps:], format.field_bits, words.shape[-2])
    if block.grid_columns:
        codes, fields = _grid_codes(format, words, fields)
    else:
        codes = unpack_codes(words, format.bits)
    multiples = _cut(fields, 0, block.scale_bits, steps * block.parts)[..., None]
    scales, step = multiples[..., : block.parts, :], header[..., None, None, :steps].float()
    if block.scales == "signed":
        scales = scales - (1 << block.scale_bits - 1)
    elif block.scales == "odd":
        scales = 2 * scales + 1
    elif block.scales == "e4m3":
        below = ((scales >> 3) - 1).clamp_(min=0)
        scales = scales - 8 * below << below
    minimums = -step[..., 1:] * multiples[..., block.parts :, :] if format.has_minimum else None
    return Blocks(codes.unflatten(-1, (block.parts, -1)), step[..., :1] / block.divisor * scales, minimums)


def values(format: WeightFormat, header: Tensor, packed: Tensor) -> Tensor:
    """Float32 [rows, the columns of whole groups]."""
    codes, scales, minimums = decode(format, header, packed)
    found = (
        levels_on(format, codes.device).index_select(0, codes.flatten().int()).view(codes.shape).mul_(scales)
    )
    return (found if minimums is None else found.add_(minimums)).flatten(1)


def _cut(fields: Tensor, first: int, width: int, count: int) -> Tensor:
    shifts = first + width * torch.arange(count, dtype=torch.int32, device=fields.device)
    return fields[..., None] >> shifts & (1 << width) - 1


def _fields(string: Tensor, width: int, count: int) -> Tensor:
    halves = torch.nn.functional.pad(string.view(torch.int16).long() & 0xFFFF, (0, 3))
    starts = width * torch.arange(count, device=string.device)
    windows = halves[..., :-2] | halves[..., 1:-1] << 16 | halves[..., 2:] << 32
    return (windows.index_select(-1, starts // 16) >> starts % 16 & (1 << width) - 1).int()


def _grid_codes(format: WeightFormat, words: Tensor, fields: Tensor) -> tuple[Tensor, Tensor]:
    """And the fields with all their bits."""
    block = format.super_block
    assert block is not None
    first, high_bits = block.parts * block.scale_bits, block.index_bits - 8
    if block.deltas:
        signs = _cut(fields, first + block.indices * high_bits, 1, block.deltas).to(torch.uint8)
        signs = signs[..., None].expand(*signs.shape, BLOCK_COLUMNS // block.deltas)
    else:
        signs = unpack_codes(words[..., -4:], 1).unflatten(-1, (4, 8))
    if block.has_parity:
        places = format.field_bits + torch.arange(4, device=words.device)
        fields = fields | (signs[..., 7].long() << places).sum(-1).int()
        signs[..., 7] = signs[..., :7].sum(-1) & 1
    indices = words[..., : block.indices] | _cut(fields, first, high_bits, block.indices) << 8
    entries = grid_on(format, words.device).index_select(0, indices.flatten()).view(*indices.shape, 1)
    columns = torch.arange(block.grid_columns, dtype=torch.int16, device=words.device)
    sizes = entries >> _shifts_in_entry(columns, block.grid_columns) & (1 << 16 // block.grid_columns) - 1
    return sizes.to(torch.uint8).flatten(-2) + SIGN * signs.flatten(-2), fields
