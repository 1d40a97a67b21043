"""Gives the loader a rotated matrix's column scales and bytes: as saved, or rounded now."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.cpu.rotated_rounding import RotatedRounding
from xpu_llm.base.errors import InputError
from xpu_llm.models.input_summaries import InputSummaries
from xpu_llm.quant.rotation import InputSummary

if TYPE_CHECKING:
    from xpu_llm.models.loader import Part


class RoundedWeights:
    """Rounds float weights as the summaries suggest."""

    def __init__(self, cpu: CpuBackend, summaries: InputSummaries) -> None:
        self._cpu, self._summaries = cpu, summaries
        self._rounding: tuple[object, RotatedRounding] | None = None

    def inputs(self, part: "Part") -> InputSummary:
        whole = self._summaries.of(part.weight, part.whole_expert)
        return whole if part.columns is None else whole.cut(part.columns)

    def encoded(self, part: "Part", rows: slice) -> Tensor:
        weight = part.weight
        assert weight.format is not None
        key = weight.buffer_name, part.column_scales_row
        if self._rounding is None or self._rounding[0] != key:
            self._rounding = key, RotatedRounding(self._cpu, weight.format, self.inputs(part))
        return self._rounding[1].quantize(part.stored.read(rows))


class RotatedLoader:
    """Without `rounded`, the checkpoint is saved in these formats, or is random."""

    def __init__(self, rounded: RoundedWeights | None = None) -> None:
        self._rounded = rounded
        self._latest: tuple[object, Tensor] | None = None

    def column_scales(self, part: "Part") -> Tensor:
        if self._rounded is not None:
            return self._rounded.inputs(part).column_scales
        weight, scales = part.weight, part.stored.column_scales()
        if scales is None:
            raise InputError(
                f"{part.source.name} is not in the format that config.json names. Save it again."
            )
        key = weight.buffer_name, part.column_scales_row
        if self._latest and self._latest[0] == key and not torch.equal(self._latest[1], scales):
            raise InputError(
                f"{part.source.name} has other column scales than the matrices that share its input. "
                "Quantize the float model again."
            )
        self._latest = key, scales
        return scales

    def encoded(self, part: "Part", rows: slice) -> Tensor:
        """Canonical bytes."""
        assert part.weight.format is not None
        if self._rounded is not None:
            return self._rounded.encoded(part, rows)
        return part.stored.read_as(part.weight.format, rows)
