"""A matrix in the buffers that hold it: one, or several where a GPU caps an allocation or offloads."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_llm.backends.cpu.packing import PanelLayout
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.layout import WeightLayout
from xpu_llm.backends.ops import Matrix
from xpu_llm.layers.weight import Weight


class Slab(NamedTuple):
    rows: range  # of the whole matrix
    matrix: Matrix
    order: Tensor | None = None  # for each of its columns, that of the input
    is_on_cpu: bool = False  # offloaded

    def layout(self, backend: Backend) -> WeightLayout:
        return PanelLayout() if self.is_on_cpu else backend


def bind_slabs(weight: Weight, most_bytes: int | None, tensors: Mapping[str, Tensor]) -> list[Slab]:
    assert weight.format is not None
    order, held = tensors[weight.order_name] if weight.is_permuted else None, weight.slabs(most_bytes)
    if weight.cpu_rows:
        held[weight.cpu_name] = range(weight.held_rows - weight.cpu_rows, weight.held_rows)
    slabs = []
    for name, rows in held.items():
        on_cpu = name == weight.cpu_name
        scales = tensors[weight.column_scales_name(on_cpu)] if weight.is_rotated else None
        if scales is not None and weight.has_own_inputs:
            scales = scales[rows.start // weight.expert_stride : rows.stop // weight.expert_stride]
        matrix = Matrix(tensors[name], weight.format, len(rows), weight.columns, scales)
        slabs.append(Slab(rows, matrix, order, on_cpu))
    return slabs


def pack_rows(backend: Backend, slabs: list[Slab], first_row: int, encoded: Tensor) -> None:
    for slab, start, stop in _overlaps(slabs, first_row, first_row + len(encoded)):
        own = encoded[start - first_row : stop - first_row]
        slab.layout(backend).pack(slab.matrix, start - slab.rows.start, own)


def unpack_rows(backend: Backend, slabs: list[Slab], rows: slice) -> Tensor:
    return torch.cat(
        [
            slab.layout(backend).unpack(slab.matrix, slice(start - slab.rows.start, stop - slab.rows.start))
            for slab, start, stop in _overlaps(slabs, rows.start, rows.stop)
        ]
    )


def _overlaps(slabs: list[Slab], start: int, stop: int) -> Iterator[tuple[Slab, int, int]]:
    for slab in slabs:
        if start < slab.rows.stop and slab.rows.start < stop:
            yield slab, max(start, slab.rows.start), min(stop, slab.rows.stop)
