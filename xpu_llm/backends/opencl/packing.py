"""Moves weights between their canonical bytes and the panels that kernels/weights.h reads.

A panel is 16 rows, and has its blocks of 32 columns in turn. In a block the rows lie side by side, in pieces
of 16 bytes where its size allows, so that a sub-group reads adjacent memory. After all codes come the
scales and any minimums, likewise, in pieces of `header_piece_bytes`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from xpu_llm.backends.layout import WeightLayout
from xpu_llm.backends.opencl.traits import PANEL_ROWS, header_piece_bytes
from xpu_llm.backends.ops import Matrix
from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import BLOCK_COLUMNS, WeightFormat


def code_bytes(matrix: Matrix) -> int:
    return round_up(matrix.rows, PANEL_ROWS) * _row_code_bytes(matrix)


def piece_words(format: WeightFormat) -> int:
    return format.bits if format.bits % 4 else 4


class PanelLayout(WeightLayout):
    def pack(self, matrix: Matrix, first_row: int, encoded: Tensor) -> None:
        if matrix.format.group_size is None:
            sources = [encoded]
        else:
            header, codes = grouped_codec(matrix.format).split(encoded)
            sources = [codes.flatten(1), header.flatten(1)]
        first, before = divmod(first_row, PANEL_ROWS)
        for plane, source in zip(_planes(matrix), sources, strict=True):
            target = plane[first : ceil_div(first_row + len(encoded), PANEL_ROWS)]
            rows = torch.empty(len(target), PANEL_ROWS, plane.shape[1], plane.shape[3], dtype=plane.dtype)
            for edge in (0, -1) if len(rows) * PANEL_ROWS != len(encoded) else ():  # shared with other rows
                rows[edge].copy_(target[edge].clone().transpose(0, 1))
            own = rows.view(len(rows) * PANEL_ROWS, -1).view(source.dtype)[before : before + len(source)]
            own[:, : source.shape[1]], own[:, source.shape[1] :] = source, 0
            target.copy_(rows.transpose(1, 2))

    def unpack(self, matrix: Matrix, rows: slice = slice(None)) -> Tensor:
        start, stop, _ = rows.indices(matrix.rows)
        panels, own = slice(start // PANEL_ROWS, ceil_div(stop, PANEL_ROWS)), start % PANEL_ROWS
        codes, *header = (
            plane[panels]
            .clone()
            .transpose(1, 2)
            .flatten(0, 1)
            .flatten(1)[own : own + stop - start]
            .contiguous()
            for plane in _planes(matrix)
        )
        codes, format = codes.view(torch.uint8), matrix.format
        if format.group_size is None:
            return codes[:, : format.row_bytes(matrix.columns)].contiguous()
        groups = ceil_div(matrix.columns, format.group_size)
        headers = header[0][:, : groups * format.group_bytes // 2].unflatten(1, (groups, -1))
        return grouped_codec(format).join(headers, codes.unflatten(1, (groups, -1)))


def _row_code_bytes(matrix: Matrix) -> int:
    return round_up(matrix.columns, matrix.format.group_size or BLOCK_COLUMNS) * matrix.format.bits // 8


def _planes(matrix: Matrix) -> Iterator[Tensor]:
    """The codes and any headers, as [panel, piece, row in the panel, element of the piece]."""
    panels, size = ceil_div(matrix.rows, PANEL_ROWS), code_bytes(matrix)
    yield matrix.storage[:size].view(torch.int32).view(panels, -1, PANEL_ROWS, piece_words(matrix.format))
    if matrix.format.group_size is not None:
        halves = header_piece_bytes(matrix.format) // 2
        yield matrix.storage[size:].view(torch.float16).view(panels, -1, PANEL_ROWS, halves)
