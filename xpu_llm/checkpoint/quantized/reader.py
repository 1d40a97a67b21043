"""A safetensors checkpoint that another tool quantized. Its config says how, and its tensors must agree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.quantized.layouts import layout_of
from xpu_llm.checkpoint.quantized.layouts.fp4 import Fp4Tensor
from xpu_llm.checkpoint.quantized.layouts.gptq import Gptq
from xpu_llm.checkpoint.quantized.layouts.module import Layout, Module
from xpu_llm.checkpoint.quantized.methods import Quantization
from xpu_llm.checkpoint.quantized.mxfp4 import Mxfp4Experts
from xpu_llm.checkpoint.reader import (
    FLOAT_TYPES,
    PACKED_SUFFIXES,
    FileTensor,
    SafetensorsCheckpoint,
    StoredTensor,
)
from xpu_llm.quant.coded_rows import CodedRows
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.schemes import Scheme

_MAPPED_TENSORS = 6  # one module's
_VOTERS = 7


@dataclass(frozen=True, slots=True)
class QuantizedTensor(StoredTensor):
    layout: Layout
    order: Tensor | None = None  # in which it gives its columns

    @property
    def scheme(self) -> Scheme:
        """With the format that holds it."""
        return self.layout.module.scheme.at_width(self.layout.module.columns)

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        if self.order is not None or (order := self.layout.order()) is None:
            return self._coded(rows, self.order).values()
        values = self._coded(rows, order).values()
        return torch.empty_like(values).index_copy_(1, order.long(), values)

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        scheme = self.scheme
        if (
            format == scheme.format
            and not scheme.is_converted
            and scheme.is_permuted == (self.order is not None)
        ):
            return self._coded(rows, self.order).encoded(format)
        if format.group_size is not None and format != scheme.widened().format:
            raise InputError(
                f"{self.layout.module.name} is {scheme.name}, unlike the first expert of its layer. "
                "Experts that differ in format are not supported."
            )
        return StoredTensor.read_as(self, format, rows)

    def reordered(self, columns: int) -> tuple[Tensor, StoredTensor]:
        if (order := self.layout.order()) is None:
            return StoredTensor.reordered(self, columns)
        return order, replace(self, order=order)

    def _coded(self, rows: slice, order: Tensor | None) -> CodedRows:
        coded = self.layout.read(rows)
        # A minimum is up to 31 times its scale.
        if not bool((coded.scales.abs() < torch.finfo(torch.float16).max / 32).all()):
            raise InputError(
                f"{self.layout.module.name} has scales that are NaN or far too large. It is damaged."
            )
        return coded if order is None else replace(coded, codes=coded.codes.index_select(1, order))


class QuantizedCheckpoint(SafetensorsCheckpoint):
    def __init__(self, paths: Sequence[Path], quantization: Quantization) -> None:
        super().__init__(paths)
        self._quantization, self._lookup = quantization, self._tensors.get
        # Some layouts spread a row over the whole tensor. The pages go when the mapping does.
        self._mapped = lru_cache(_MAPPED_TENSORS)(FileTensor.mapped)
        self._votes: dict[str, bool] = {}

    def __contains__(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        if f"{name}_blocks" in self._tensors:
            return True
        return name in self._tensors or any(f"{module}.{end}" in self._tensors for end in PACKED_SUFFIXES)

    def find(self, name: str, shape: tuple[int, ...], either_way: bool = False) -> StoredTensor:
        module, plain = name.removesuffix(".weight"), self._tensors.get(name)
        is_float = plain is not None and plain.dtype in FLOAT_TYPES and plain.shape == shape
        if len(shape) == 3 and f"{name}_blocks" in self._tensors:
            return Mxfp4Experts.find(name, shape, self._lookup)
        if module == name or len(shape) != 2 or (either_way and is_float):
            return super().find(name, shape)
        if (scheme := self._quantization.scheme_of(module)) is None or scheme.layout == "blocks":
            return super().find(name, shape)
        found = Module(module, *shape, scheme, self._lookup, self._mapped)
        if scheme.layout in ("nvfp4", "mxfp4"):
            return Fp4Tensor.checked(found)
        layout = layout_of(found)
        if isinstance(layout, Gptq) and not scheme.is_symmetric and len(self._votes) < _VOTERS:
            self._check_format(layout)
        return QuantizedTensor(layout)

    def _check_format(self, layout: Gptq) -> None:
        """Nothing records how asymmetric zeros are stored but the label, so the first modules vote on it."""
        if (module := layout.module).name not in self._votes:
            self._votes[module.name] = layout.suits_other_format()
        if sum(self._votes.values()) > _VOTERS // 2:
            other = "gptq_v2" if module.scheme.zeros_less_one else "gptq"
            raise module.fault(
                "qzeros",
                "puts the weights a whole step off zero, as do other modules', so the checkpoint is "
                f'mislabelled. Set "checkpoint_format": "{other}" in the quantization_config of config.json',
            )
