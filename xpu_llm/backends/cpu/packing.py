"""Moves weights between their canonical bytes and the panels of csrc/layout.h."""

from collections.abc import Iterator

import torch
from torch import Tensor

from xpu_llm.backends.interface import Matrix
from xpu_llm.quant.codecs import Grouped, codec
from xpu_llm.spec.backends import CPU
from xpu_llm.spec.formats import SCALE_BYTES
from xpu_llm.spec.sizes import ceil_div

_PANEL = CPU.panel_rows


def pack(matrix: Matrix, first_row: int, encoded: Tensor) -> None:
    planes = _planes(matrix)
    if isinstance(format := codec(matrix.format), Grouped):
        scales, codes = format.split(encoded)
        sources = [
            scales.squeeze(-1),
            _flip_sign(matrix, codes).clone(memory_format=torch.contiguous_format).view(torch.int32),
        ]
    else:
        sources = [encoded.view(planes[0].dtype)]
    for panels, lanes, rows in _runs(first_row, len(encoded)):
        for plane, source in zip(planes, sources, strict=True):
            target = plane[panels, lanes]
            target.copy_(source[rows].view(target.shape))


def unpack(matrix: Matrix, rows: slice) -> Tensor:
    wanted = torch.arange(matrix.rows)[rows]
    planes = [plane[wanted // _PANEL, wanted % _PANEL].contiguous() for plane in _planes(matrix)]
    if isinstance(format := codec(matrix.format), Grouped):
        scales, codes = planes
        return format.join(scales.unsqueeze(-1), _flip_sign(matrix, codes.view(torch.uint8)))
    return planes[0].flatten().view(torch.uint8).view(len(wanted), -1)


def _planes(matrix: Matrix) -> list[Tensor]:
    """Views of the storage that are indexed [panel, row in the panel, ...]: floats, or scales and codes."""
    panels = ceil_div(matrix.rows, _PANEL)
    if matrix.format.group_size is None:
        elements = matrix.storage.view(getattr(torch, matrix.format.name))
        return [elements.view(panels, matrix.columns, _PANEL).transpose(1, 2)]
    groups = matrix.storage.view(panels, ceil_div(matrix.columns, matrix.format.group_size), -1)
    scales = groups[..., : _PANEL * SCALE_BYTES].view(torch.float16)
    chunks = groups[..., _PANEL * SCALE_BYTES :].view(torch.int32).unflatten(2, (-1, _PANEL))
    return [scales.transpose(1, 2), chunks.permute(0, 3, 1, 2)]


def _flip_sign(matrix: Matrix, codes: Tensor) -> Tensor:
    """The kernels take unsigned codes, which the 4-bit ones are already."""
    return codes ^ 0x80 if matrix.format.bits == 8 else codes


def _runs(first_row: int, count: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cuts rows into whole panels and parts of one: (panels, rows within each, rows of the source)."""
    done = 0
    while done < count:
        panel, lane = divmod(first_row + done, _PANEL)
        lanes = min(_PANEL - lane, count - done)
        panels = (count - done) // _PANEL if lanes == _PANEL else 1
        yield slice(panel, panel + panels), slice(lane, lane + lanes), slice(done, done + panels * lanes)
        done += panels * lanes
