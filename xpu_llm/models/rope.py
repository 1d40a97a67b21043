"""The table of rotary cosines and sines, in float32 arithmetic as the models were trained."""

import math

import torch
from torch import Tensor

from xpu_llm.spec.model import LinearScaling, Llama3Scaling, OtherScaling, Rope, YarnScaling

_POSITIONS_AT_A_TIME = 1024


def fill_rope_table(rope: Rope, table: Tensor) -> None:
    frequencies = _frequencies(rope)
    amplitude = rope.scaling.amplitude if isinstance(rope.scaling, YarnScaling) else 1.0
    for first in range(0, len(table), _POSITIONS_AT_A_TIME):
        rows = table[first : first + _POSITIONS_AT_A_TIME]
        angles = torch.outer(torch.arange(first, first + len(rows)).float(), frequencies)
        rows.copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude)


def _frequencies(rope: Rope) -> Tensor:
    """Each scaling slows the low frequencies by its factor; they differ in which count as low."""
    base: Tensor = 1 / rope.theta ** (torch.arange(0, rope.width, 2).float() / rope.width)
    match scaling := rope.scaling:
        case None:
            return base
        case OtherScaling():
            raise NotImplementedError(f"rope type {scaling.kind}")
        case LinearScaling():
            slowed = torch.ones_like(base)
        case Llama3Scaling():
            rotations = scaling.original_context * base / math.tau
            slowed = 1 - _ramp(rotations, scaling.low_frequency_factor, scaling.high_frequency_factor)
        case YarnScaling():
            first, last = (
                math.log(scaling.original_context / (rotations * math.tau), rope.theta) * rope.width / 2
                for rotations in (scaling.fast_rotations, scaling.slow_rotations)
            )
            if scaling.truncate:
                first, last = math.floor(first), math.ceil(last)
            slowed = _ramp(torch.arange(len(base)).float(), max(first, 0), min(last, rope.width - 1))
    return base * (1 - slowed) + base / scaling.factor * slowed


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    return ((values - start) / ((end - start) or 1e-3)).clamp(0, 1)
