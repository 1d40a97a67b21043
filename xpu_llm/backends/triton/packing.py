"""Weights as the kernels read them, in as many bytes as their canonical form.

Floats are [row, column]. Integer formats have their codes, then float16 scales as [group, row]. Codes
are unsigned and run along a row; of two in a byte, the even column has the low bits. For 4 bits this
is also what oneDNN's int4 product on XPU takes, so that one copy can serve both.
"""

import torch
from torch import Tensor

from xpu_llm.backends.interface import Matrix
from xpu_llm.quant.codecs import Grouped, codec
from xpu_llm.spec.formats import SCALE_BYTES
from xpu_llm.spec.sizes import ceil_div


def planes(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Views of the storage: the floats, or the codes as int32 and their scales."""
    if matrix.format.group_size is None:
        return matrix.storage.view(getattr(torch, matrix.format.name)).view(matrix.rows, -1), None
    scale_bytes = SCALE_BYTES * matrix.rows * ceil_div(matrix.columns, matrix.format.group_size)
    codes, scales = matrix.storage[:-scale_bytes], matrix.storage[-scale_bytes:]
    return codes.view(torch.int32).view(matrix.rows, -1), scales.view(torch.float16).view(-1, matrix.rows)


def pack(matrix: Matrix, first_row: int, encoded: Tensor) -> None:
    (values, scales), rows = planes(matrix), slice(first_row, first_row + len(encoded))
    if scales is not None:
        group_scales, codes = _grouped(matrix).split(encoded)
        scales[:, rows] = group_scales.squeeze(-1).T
        if matrix.format.bits == 4:
            in_order = torch.cat([codes & 15, codes >> 4], dim=-1)
            encoded = (in_order[..., 0::2] | in_order[..., 1::2] << 4).flatten(1)
        else:
            encoded = (codes ^ 0x80).flatten(1)
    values.view(torch.uint8)[rows] = encoded


def unpack(matrix: Matrix, rows: slice) -> Tensor:
    values, scales = planes(matrix)
    codes = values.view(torch.uint8)[rows].cpu()
    if scales is None:
        return codes
    codes = codes.unflatten(1, (len(scales), -1))
    if matrix.format.bits == 4:
        low, high = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(2).chunk(2, dim=-1)
        codes = low | high << 4
    else:
        codes = codes ^ 0x80
    return _grouped(matrix).join(scales[:, rows].cpu().T.flatten().view(len(codes), -1, 1), codes)


def _grouped(matrix: Matrix) -> Grouped:
    grouped = codec(matrix.format)
    assert isinstance(grouped, Grouped)
    return grouped
