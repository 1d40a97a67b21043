"""Weights as the kernels read them, in as many bytes as their canonical form.

Floats are [row, column]. Grouped formats have each plane of their codes as [row, word], then float16
scales and any minimums as [group, row]. Integers are unsigned, and within a word the first column has
the lowest bits. For sym_int4 this is also what oneDNN's product on XPU takes, so one copy serves both.
Super-blocks keep their canonical words as [row, word], and then their headers as [row, group, half].
"""

import struct
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_llm.backends.layout import WeightLayout
from xpu_llm.backends.ops import Matrix
from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant import super_blocks
from xpu_llm.quant.bit_planes import join_bits, pack_codes, split_bits, unpack_codes
from xpu_llm.quant.codecs import byte_scales, grouped_codec
from xpu_llm.quant.formats import WeightFormat, plane_widths
from xpu_llm.quant.hadamard import hadamard

ROTATED_LEVELS = -1  # as kernels/codes.py has it, which only Triton can import


class Planes(NamedTuple):
    """Views of a matrix's storage."""

    values: Tensor  # floats, or the codes' low bits in int32 words
    high_bits: Tensor | None = None  # or a super-block's grid, which all matrices share
    scales: Tensor | None = None
    minimums: Tensor | None = None

    @property
    def codes(self) -> list[Tensor]:
        return [plane for plane in self[:2] if plane is not None]

    @property
    def header(self) -> list[Tensor]:
        return [plane for plane in self[2:] if plane is not None]


def planes(matrix: Matrix) -> Planes:
    format, rows = matrix.format, matrix.rows
    if format.group_size is None:
        return Planes(matrix.storage.view(getattr(torch, format.name)).view(rows, -1))
    groups = ceil_div(matrix.columns, format.group_size)
    if format.super_block:
        words, header = matrix.storage.tensor_split([rows * groups * format.group_size * format.bits // 8])
        super_blocks.levels_on(format, words.device)  # uploaded now, which it cannot be within a graph
        grid = super_blocks.grid_on(format, words.device) if format.grid_columns else None
        return Planes(
            words.view(torch.int32).view(rows, -1), grid, header.view(torch.float16).view(rows, groups, -1)
        )
    sizes = [rows * groups * format.group_size * width // 8 for width in plane_widths(format.bits)]
    *codes, header = matrix.storage.split([*sizes, rows * groups * format.group_bytes])
    low, *high = (plane.view(torch.int32).view(rows, -1) for plane in codes)
    return Planes(low, high[0] if high else None, *header.view(torch.float16).view(-1, groups, rows).unbind())


def levels_constant(format: WeightFormat) -> int | None:
    """A table format's levels, as the kernels take them."""
    if format.is_rotated:
        return ROTATED_LEVELS
    return int.from_bytes(struct.pack(f"<{len(format.levels)}f", *format.levels), "little") or None


def super_block_constant(format: WeightFormat) -> int | None:
    """Its figures, in the order of kernels/super_blocks.py."""
    if (block := format.super_block) is None:
        return None
    scales = block.scale_bits, ("unsigned", "signed", "odd", "e4m3").index(block.scales), block.parts
    zero = 0 if format.has_minimum or format.levels else 1 << format.bits - 1
    grid = block.grid_columns, block.index_bits - 8, block.has_parity, block.deltas
    figures = 1 + format.has_minimum, format.field_bits, *scales, block.divisor.bit_length() - 1, zero, *grid
    return int.from_bytes(bytes(figures), "little")


class PlaneLayout(WeightLayout):
    def pack(self, matrix: Matrix, first_row: int, encoded: Tensor) -> None:
        format, target, rows = matrix.format, planes(matrix), slice(first_row, first_row + len(encoded))
        if format.group_size is None:
            target.values.view(torch.uint8)[rows] = encoded
            return
        header, packed = grouped_codec(format).split(encoded)
        if format.super_block and target.scales is not None:
            target.scales[rows], target.values.view(torch.uint8)[rows] = header, packed.flatten(1)
            return
        for plane, values in zip(target.header, header.unbind(-1), strict=True):
            plane[:, rows] = values.T
        parts = split_bits(_flip_sign(format, unpack_codes(packed, format.bits).flatten(1)), format.bits)
        for plane, part, width in zip(target.codes, parts, plane_widths(format.bits), strict=True):
            joined, *fields = part.unflatten(1, (-1, 8 // width)).unbind(-1)
            for index, field in enumerate(fields, 1):
                joined = joined | field << index * width
            plane.view(torch.uint8)[rows] = joined

    def unpack(self, matrix: Matrix, rows: slice = slice(None)) -> Tensor:
        format, source = matrix.format, planes(matrix)
        if format.group_size is None:
            return source.values.view(torch.uint8)[rows].cpu()
        if format.super_block and source.scales is not None:
            header, packed = source.scales[rows].cpu(), source.values.view(torch.uint8)[rows].cpu()
            return grouped_codec(format).join(header, packed.view(*header.shape[:2], -1))
        parts = []
        for plane, width in zip(source.codes, plane_widths(format.bits), strict=True):
            joined = plane.view(torch.uint8)[rows].cpu()
            fields = [joined >> shift & (1 << width) - 1 for shift in range(0, 8, width)]
            parts.append(torch.stack(fields, dim=-1).flatten(1))
        codes = _flip_sign(format, join_bits(parts, format.bits)).unflatten(1, (-1, format.group_size))
        header = torch.stack([plane[:, rows].cpu().T for plane in source.header], dim=-1)
        return grouped_codec(format).join(header.flatten().view(header.shape), pack_codes(codes, format.bits))

    def expand(self, matrix: Matrix, rows: slice | Tensor) -> Tensor:
        pick: Callable[[Tensor], Tensor]
        pick = itemgetter(rows) if isinstance(rows, slice) else partial(torch.index_select, dim=0, index=rows)
        format, stored = matrix.format, planes(matrix)
        if stored.scales is None:
            return pick(stored.values)
        if format.super_block:
            header, packed = pick(stored.scales), pick(stored.values).view(torch.uint8)
            return super_blocks.values(format, header, packed.view(*header.shape[:2], -1))[
                :, : matrix.columns
            ]
        low = plane_widths(format.bits)[0]
        codes = _fields(pick(stored.values), low)
        if stored.high_bits is not None:
            codes.add_(_fields(pick(stored.high_bits), format.bits - low), alpha=1 << low)
        scales = pick(stored.scales.transpose(0, 1))
        scales = byte_scales(scales) if format.has_byte_scales else scales
        values = _levels(codes, format).view(*scales.shape, -1).mul_(scales.unsqueeze(-1))
        if stored.minimums is not None:
            values.add_(pick(stored.minimums.transpose(0, 1)).unsqueeze(-1))
        if not format.is_rotated:
            return values.flatten(1)[:, : matrix.columns]
        assert isinstance(rows, slice), "no embedding is rotated"
        values = values @ _hadamard_matrix(values.shape[-1], values.device)
        return matrix.scaled(values.flatten(1)[:, : matrix.columns], rows)


@cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """One product takes less time than the transform's passes over the memory."""
    return hadamard(torch.eye(size, dtype=torch.float32, device=device))


def _fields(words: Tensor, width: int) -> Tensor:
    shifts = torch.arange(0, 32, width, dtype=torch.int32, device=words.device)
    return (words.unsqueeze(-1) >> shifts).bitwise_and_((1 << width) - 1).flatten(1)


def _levels(codes: Tensor, format: WeightFormat) -> Tensor:
    """Without a table in the GPU's memory, which would have to be uploaded while a graph is captured."""
    if format.is_rotated:
        return codes.add_(codes & 1, alpha=1 << format.bits - 2).float().add_(format.levels[0])
    if format.levels:
        levels = torch.zeros_like(codes, dtype=torch.float32)
        for code, level in enumerate(format.levels):
            levels.masked_fill_(codes == code, level)
        return levels
    if exponent := format.exponent_bits:
        # As the float16 with the same sign, exponent field and mantissa.
        sign = 1 << format.bits - 1
        halves = (codes & sign - 1).bitwise_left_shift_(11 + exponent - format.bits)
        halves = halves.sub_(codes.bitwise_and_(sign), alpha=1 << 16 - format.bits).short()
        return halves.view(torch.float16).float().mul_(2.0 ** (15 - min(30, (1 << exponent) - 1)))
    return codes.float().sub_(0 if format.has_minimum else 1 << format.bits - 1)


def _flip_sign(format: WeightFormat, codes: Tensor) -> Tensor:
    return codes ^ 0x80 if format.is_integer and format.bits == 8 else codes
