"""Turns rows of GGUF's blocks, as uint8 [rows, row bytes], into canonical bytes, by reordering their bits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_llm.quant.bit_planes import pack_codes
from xpu_llm.quant.codecs import codec, converted, mxfp4_groups
from xpu_llm.quant.formats import BLOCK_COLUMNS, WeightFormat
from xpu_llm.quant.gguf.types import TensorType
from xpu_llm.quant.super_blocks import join_fields, sign_plane

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NOT_A_NUMBER = 0xFF  # as an exponent


def block_values(type: TensorType, rows: Tensor) -> Tensor:
    """Exactly what the blocks stand for. Floats keep their type."""
    if type.scheme is None:
        return rows.view(_FLOATS[type.name])
    return codec(type.scheme.format).dequantize(_canonical(type, rows), _columns(type, rows))


def blocks_as(format: WeightFormat, type: TensorType, rows: Tensor) -> Tensor:
    if type.scheme is None:
        return codec(format).quantize(block_values(type, rows))
    return converted(_canonical(type, rows), type.scheme.format, format, _columns(type, rows))


def has_finite_scales(type: TensorType, rows: Tensor) -> bool:
    if type.scheme is None:
        return True
    blocks, count = rows.view(-1, type.block_bytes), 1 + type.scheme.format.has_minimum
    if type.name == "MXFP4":
        return not bool((blocks[:, 0] == _NOT_A_NUMBER).any())
    halves = _iq1_m_step(blocks[:, -8:]) if type.name == "IQ1_M" else blocks.view(torch.float16)
    steps = halves[:, -count:] if type.name in ("Q2_K", "Q3_K", "Q6_K") else halves[:, :count]
    return bool(steps.isfinite().all())


def _columns(type: TensorType, rows: Tensor) -> int:
    return rows.shape[1] // type.block_bytes * type.block_columns


def _canonical(type: TensorType, rows: Tensor) -> Tensor:
    assert type.scheme is not None
    format, blocks = type.scheme.format, rows.view(-1, type.block_bytes)
    if type.name == "MXFP4":
        return mxfp4_groups(*blocks.view(len(rows), -1, type.block_bytes).split([1, 16], dim=2))
    if type.name in ("Q5_0", "Q5_1"):
        header, high, low = blocks.split([format.group_bytes, 4, 16], dim=1)
        return torch.cat([header, low, sign_plane(high)], dim=1).view(len(rows), -1)
    if type.name not in _SUPER_BLOCKS:
        return rows
    steps, fields, words = _SUPER_BLOCKS[type.name](blocks)
    return torch.cat([join_fields(format, steps, fields), words.flatten(1)], dim=1).view(len(rows), -1)


class _SuperBlocks(NamedTuple):
    """In the words of super_blocks.py."""

    steps: Tensor
    fields: Tensor
    words: Tensor


def _cut(data: Tensor, width: int, dim: int = -2) -> Tensor:
    """Each byte's pieces of `width` bits, lowest first, along a new axis."""
    return torch.stack([data >> shift & (1 << width) - 1 for shift in range(0, 8, width)], dim=dim)


def _by_block(data: Tensor) -> Tensor:
    return data.reshape(len(data), 8, -1)


def _joined(*pieces: tuple[Tensor, int]) -> Tensor:
    """Fields, from pieces that each have some numbers of so many bits for each block."""
    numbers = [(number, width) for piece, width in pieces for number in _by_block(piece).int().unbind(-1)]
    fields, shift = torch.zeros_like(numbers[0][0]), 0
    for number, width in numbers:
        fields, shift = fields | number << shift, shift + width
    return fields


def _planes(*planes: tuple[Tensor, int]) -> Tensor:
    """Words, from the codes' low bits and any high ones."""
    return torch.cat(
        [pack_codes(codes.reshape(len(codes), 8, BLOCK_COLUMNS), w) for codes, w in planes], dim=-1
    )


def _two_bits(data: Tensor) -> tuple[Tensor, int]:
    return _cut(data.unflatten(1, (2, 32)), 2), 2


def _q2_k(blocks: Tensor) -> _SuperBlocks:
    multiples, codes, steps = blocks.split([16, 64, 4], dim=1)
    return _SuperBlocks(steps, _joined((multiples & 15, 4), (multiples >> 4, 4)), _planes(_two_bits(codes)))


def _q3_k(blocks: Tensor) -> _SuperBlocks:
    high, low, low_scales, high_scales, step = blocks.split([32, 64, 8, 4, 2], dim=1)
    scales = _cut(low_scales, 4).flatten(1) | _cut(high_scales, 2).flatten(1) << 4
    return _SuperBlocks(step, _joined((scales, 6)), _planes(_two_bits(low), (_cut(high, 1), 1)))


def _q4_k_or_q5_k(blocks: Tensor) -> _SuperBlocks:
    steps, early, late, high, low = blocks.split([4, 8, 4, blocks.shape[1] - 144, 128], dim=1)
    # The first four blocks' scales and minimums have a byte each, whose top bits belong to the last four's.
    early = early.unflatten(1, (2, 4))
    scales, minimums = torch.cat([early & 63, _cut(late, 4) | early >> 6 << 4], dim=2).unbind(1)
    planes = [(_cut(low.unflatten(1, (4, 32)), 4), 4), *([(_cut(high, 1), 1)] if high.numel() else [])]
    return _SuperBlocks(steps, _joined((scales, 6), (minimums, 6)), _planes(*planes))


def _q6_k(blocks: Tensor) -> _SuperBlocks:
    low, high, scales, step = blocks.split([128, 64, 16, 2], dim=1)
    words = _planes((_cut(low.unflatten(1, (2, 64)), 4), 4), _two_bits(high))
    return _SuperBlocks(step, _joined((scales ^ 0x80, 8)), words)


def _iq4_xs(blocks: Tensor) -> _SuperBlocks:
    step, high, low, words = blocks.split([2, 2, 4, 128], dim=1)
    return _SuperBlocks(step, _joined((_cut(low, 4, -1), 4), (_cut(high, 2, -1), 2)), words)


def _with_signs(indices: Tensor, signs: Tensor) -> Tensor:
    return torch.cat([_by_block(indices), sign_plane(_by_block(signs))], dim=-1)


def _with_scale_in_signs(step: Tensor, indices: Tensor, rest: Tensor) -> _SuperBlocks:
    """`rest` has a word for each block: four times seven signs, and its scale."""
    word, places = rest.contiguous().view(torch.int32).view(-1, 8, 1), torch.arange(4, dtype=torch.int32)
    signs = word >> 7 * places & 127 | (word >> 28 + places & 1) << 7
    return _SuperBlocks(step, word[..., 0], _with_signs(indices, signs.to(torch.uint8)))


def _iq2_xxs(blocks: Tensor) -> _SuperBlocks:
    return _with_scale_in_signs(blocks[:, :2], *_by_block(blocks[:, 2:]).split(4, dim=2))


def _iq3_xxs(blocks: Tensor) -> _SuperBlocks:
    return _with_scale_in_signs(*blocks.split([2, 64, 32], dim=1))


def _iq2_xs(blocks: Tensor) -> _SuperBlocks:
    step, pairs, scales = blocks.split([2, 64, 8], dim=1)
    indices, rest = pairs[:, ::2], pairs[:, 1::2]  # an index's ninth bit, and then seven signs
    return _SuperBlocks(step, scales.int(), _with_signs(indices, rest >> 1 | rest << 7))


def _iq2_s(blocks: Tensor) -> _SuperBlocks:
    step, indices, signs, high, scales = blocks.split([2, 32, 32, 8, 8], dim=1)
    return _SuperBlocks(step, _joined((scales, 8), (high, 8)), _with_signs(indices, signs))


def _iq3_s(blocks: Tensor) -> _SuperBlocks:
    step, indices, high, signs, scales = blocks.split([2, 64, 8, 32, 4], dim=1)
    return _SuperBlocks(step, _joined((_cut(scales, 4, -1), 4), (high, 8)), _with_signs(indices, signs))


def _iq1_s(blocks: Tensor) -> _SuperBlocks:
    step, indices, rest = blocks.split([2, 32, 16], dim=1)
    half = rest.view(torch.int16)
    return _SuperBlocks(step, _joined((half >> 12 & 7, 3), (half & 0xFFF, 12), (half >> 15 & 1, 1)), indices)


def _iq1_m(blocks: Tensor) -> _SuperBlocks:
    indices, rest, halves = blocks.split([32, 16, 8], dim=1)
    scales = halves.view(torch.int16)[..., None] >> torch.arange(0, 12, 3, dtype=torch.int16) & 7
    nibbles = _cut(rest, 4, -1)
    return _SuperBlocks(
        _iq1_m_step(halves), _joined((scales, 3), (nibbles & 7, 3), (nibbles >> 3, 1)), indices
    )


def _iq1_m_step(halves: Tensor) -> Tensor:
    """It is spread over their top nibbles."""
    nibbles = halves[:, 1::2] >> 4
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.float16)


# The types that are not here have their canonical bytes in a file.
_SUPER_BLOCKS: dict[str, Callable[[Tensor], _SuperBlocks]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k_or_q5_k,
    "Q5_K": _q4_k_or_q5_k,
    "Q6_K": _q6_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_XS": _iq4_xs,
}
