"""Moves weights between their canonical bytes and the panels of csrc/layout.h."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.cpu import abi
from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.backends.layout import WeightLayout
from xpu_llm.backends.ops import Matrix
from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.super_blocks import grid_on

_PANEL = CPU.panel_rows


def describe(matrix: Matrix) -> Any:
    format = matrix.format
    head = matrix.storage.data_ptr(), abi.ENCODINGS[_encoding(format)], matrix.rows, matrix.columns
    if format.group_size is None:
        return abi.Matrix(*head)
    grid = grid_on(format).data_ptr() if format.grid_columns else None
    scales = matrix.column_scales
    if format.is_rotated and not (scales is not None and scales.dtype == torch.float32):
        raise ValueError(f"{format.name} needs its column scales in float32")
    columns = () if scales is None else (scales.data_ptr(), matrix.columns * (len(scales) > 1))
    return abi.Matrix(
        *head, format.group_size, format.bits, format.has_minimum, _levels(format).data_ptr(), grid, *columns
    )


def lane_bytes(format: WeightFormat) -> int:
    """So many of a row's floats or codes lie together."""
    if format.group_size is None:
        return format.bits // 8
    return 2 if _encoding(format).startswith("fp8") else 4


class PanelLayout(WeightLayout):
    def pack(self, matrix: Matrix, first_row: int, encoded: Tensor) -> None:
        planes = _planes(matrix)
        if matrix.format.group_size is None:
            sources = [encoded.view(planes[0].dtype)]
        else:
            header, codes = grouped_codec(matrix.format).split(encoded)
            codes = _flip_sign(matrix.format, codes).clone(memory_format=torch.contiguous_format)
            sources = [header, codes.view(planes[1].dtype)]
        for panels, lanes, rows in _runs(first_row, len(encoded)):
            for plane, source in zip(planes, sources, strict=True):
                target = plane[panels, lanes]
                target.copy_(source[rows].view(target.shape))

    def unpack(self, matrix: Matrix, rows: slice = slice(None)) -> Tensor:
        start, stop, _ = rows.indices(matrix.rows)
        panels, first = slice(start // _PANEL, ceil_div(stop, _PANEL)), start % _PANEL
        planes = [
            plane[panels]
            .clone(memory_format=torch.contiguous_format)
            .flatten(0, 1)[first : first + stop - start]
            for plane in _planes(matrix)
        ]
        if matrix.format.group_size is None:
            return planes[0].view(torch.uint8)
        header, codes = planes
        return grouped_codec(matrix.format).join(header, _flip_sign(matrix.format, codes.view(torch.uint8)))


def _encoding(format: WeightFormat) -> str:
    if format.name in abi.ENCODINGS:
        return format.name
    return "integer" if format.is_integer else "rotated" if format.is_rotated else "table"


@cache  # which also keeps them alive for the kernels
def _levels(format: WeightFormat) -> Tensor:
    levels = grouped_codec(format).levels
    return levels[_flip_sign(format, torch.arange(len(levels), device="cpu"))]


def _planes(matrix: Matrix) -> list[Tensor]:
    """Views of the storage that are indexed [panel, row in the panel, ...]: floats, or headers and codes."""
    format, panels = matrix.format, ceil_div(matrix.rows, _PANEL)
    if format.group_size is None:
        elements = matrix.storage.view(getattr(torch, format.name))
        return [elements.view(panels, matrix.columns, _PANEL).transpose(1, 2)]
    groups = matrix.storage.view(panels, ceil_div(matrix.columns, format.group_size), -1)
    header = groups[..., : _PANEL * format.group_bytes].view(torch.float16)
    lane = torch.int16 if lane_bytes(format) == 2 else torch.int32
    codes = groups[..., _PANEL * format.group_bytes :].view(lane)
    return [plane.unflatten(2, (-1, _PANEL)).permute(0, 3, 1, 2) for plane in (header, codes)]


def _flip_sign(format: WeightFormat, codes: Tensor) -> Tensor:
    """The kernels take unsigned integers, which the narrower ones are already."""
    return codes ^ 0x80 if format.is_integer and format.bits == 8 else codes


def _runs(first_row: int, count: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cuts rows into whole panels and parts of one: (panels, rows within each, rows of the source)."""
    done = 0
    while done < count:
        panel, lane = divmod(first_row + done, _PANEL)
        lanes = min(_PANEL - lane, count - done)
        panels = (count - done) // _PANEL if lanes == _PANEL else 1
        yield slice(panel, panel + panels), slice(lane, lane + lanes), slice(done, done + panels * lanes)
        done += panels * lanes
