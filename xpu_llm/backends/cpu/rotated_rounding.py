"""Rounds a matrix to a rotated format, so that its errors stay out of the inputs' strongest directions."""

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.cpu import abi
from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.hadamard import hadamard
from xpu_llm.quant.levels import ROTATED_STEPS
from xpu_llm.quant.rotation import InputSummary


class RotatedRounding:
    """A row's bytes depend on neither the other rows nor the threads."""

    def __init__(self, cpu: CpuBackend, format: WeightFormat, inputs: InputSummary) -> None:
        self._cpu, self._format, size = cpu, format, format.group_size
        assert size is not None
        padded = torch.nn.functional.pad(inputs.directions, (0, -len(inputs.column_scales) % size))
        directions = hadamard(padded.unflatten(1, (padded.shape[1] // size, size))).flatten(1).T.contiguous()
        known = {"directions": directions, "direction_count": directions.shape[1]}
        gains = torch.empty_like(directions)
        if gains.numel():
            cpu.receive(Call("feedback_gains", known | {"columns": len(directions), "out": gains}))
        self._operands = known | {
            "gains": gains,
            "column_scales": inputs.column_scales.contiguous(),
            "format": format,
            "step": ROTATED_STEPS[format.bits],
        }

    def quantize(self, weight: Tensor) -> Tensor:
        """Canonical bytes from [rows, columns] of any float type."""
        rows, columns = weight.shape
        weight = weight.float() if weight.dtype == torch.float64 else weight
        out = torch.empty(rows, self._format.row_bytes(columns), dtype=torch.uint8)
        own = {
            "weights": weight.contiguous().view(torch.uint8),
            "encoding": abi.ENCODINGS[str(weight.dtype).removeprefix("torch.")],
        }
        self._cpu.receive(
            Call("round_rotated", self._operands | own | {"rows": rows, "columns": columns, "out": out})
        )
        return out
