"""A packed matrix as a torch module, which changes its layout when it changes its device."""

from collections.abc import Callable
from functools import cache
from typing import Self

import torch
from torch import Tensor, nn

from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.standalone import Standalone
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import strips
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.spec.devices import GPU_KINDS

HOST = torch.device("cpu")
Conversion = Callable[[Tensor], Tensor]  # what Module.to, half and the like apply to each tensor


@cache
def kernels_for(device: torch.device) -> Standalone:
    if device.type == "cpu":
        from xpu_llm.backends.cpu.standalone import CpuStandalone

        return CpuStandalone()
    if device.type in GPU_KINDS:
        from xpu_llm.backends.gpu.standalone import GpuStandalone

        with torch.inference_mode(False):  # it outlives its first caller's mode
            return GpuStandalone(device)
    raise InputError(f"Low-bit layers run on cpu, xpu and cuda, not on {device.type}.")


def outcome(
    convert: Conversion, device: torch.device, dtype: torch.dtype
) -> tuple[torch.device, torch.dtype]:
    """Where a conversion would put a float tensor, and as what."""
    probe = convert(torch.empty(0, dtype=dtype, device=device))
    return probe.device, probe.dtype


class LowBitWeight(nn.Module):
    storage: Tensor
    order: Tensor | None  # held column j is the input's column order[j], so that each group lies together
    column_scales: Tensor | None  # of a rotated format

    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        """`dtype` is that of the floats around it."""
        super().__init__()
        self.format, self.rows, self.columns, self.dtype = matrix.format, matrix.rows, matrix.columns, dtype
        self.stays_on_host = False
        # A buffer counts in the model's footprint. Its layout is the device's, so it is not state.
        self.register_buffer("storage", matrix.storage, persistent=False)
        self.register_buffer("order", None, persistent=False)
        self.register_buffer("column_scales", matrix.column_scales, persistent=False)

    @classmethod
    def empty(cls, format: WeightFormat, rows: int, columns: int, dtype: torch.dtype) -> Self:
        return cls(kernels_for(HOST).empty_matrix(format, rows, columns), dtype)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.storage, self.format, self.rows, self.columns, self._buffers["column_scales"])

    @property
    def kernels(self) -> Standalone:
        return kernels_for(self.storage.device)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        order = self._buffers["order"]  # an attribute would go through Module's slow lookup
        return self.kernels.linear(x if order is None else x.index_select(-1, order), self.matrix, bias)

    def fill(self, encoded: Callable[[slice], Tensor]) -> Self:
        """From the canonical bytes of a few rows at a time."""
        _fill(self.kernels, self.matrix, encoded)
        return self

    def encoded(self, rows: slice = slice(None)) -> Tensor:
        return self.kernels.unpack(self.matrix, rows)

    def fill_from_floats(self, values: Tensor) -> Self:
        held = slice(None) if self.order is None else self.order.cpu()
        scales = 1 if self.column_scales is None else self.column_scales.cpu()
        return self.fill(lambda rows: codec(self.format).quantize(values[rows].cpu()[:, held] / scales))

    def dequantize(self) -> Tensor:
        """With the columns in the input's order."""
        values = torch.empty(self.rows, self.columns, dtype=self.dtype, device=self.storage.device)
        places = slice(None) if self.order is None else self.order.cpu().argsort()
        for rows in strips(range(self.rows), self.columns):
            held = codec(self.format).dequantize(self.encoded(rows), self.columns)
            values[rows] = self.matrix.scaled(held, rows)[:, places]
        return values

    def extra_repr(self) -> str:
        size = self.format.group_size
        groups = f" in groups of {size}" if size else ""
        reordered = "" if self.order is None else ", columns reordered"
        return f"{self.rows}x{self.columns}, {self.format.name}{groups}{reordered}"

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        device, self.dtype = outcome(fn, self.storage.device, self.dtype)
        if device != self.storage.device and not self.stays_on_host:
            kernels = kernels_for(device)
            moved = kernels.empty_matrix(self.format, self.rows, self.columns)
            _fill(kernels, moved, self.encoded)
            self.storage = moved.storage
            self.order = None if self.order is None else self.order.to(device)
            self.column_scales = None if self.column_scales is None else self.column_scales.to(device)
        return self


def _fill(kernels: Standalone, matrix: Matrix, encoded: Callable[[slice], Tensor]) -> None:
    for rows in strips(range(matrix.rows), matrix.columns):
        kernels.pack(matrix, rows.start, encoded(rows))
