"""The table of rotary cosines and sines, in float32 arithmetic as the models were trained."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from xpu_llm.layers.rope import (
    LinearScaling,
    Llama3Scaling,
    LongScaling,
    ProportionalScaling,
    QueryScaling,
    Rope,
    YarnScaling,
)

_POSITIONS_AT_A_TIME = 1024


def fill_rope_table(rope: Rope, table: Tensor) -> None:
    """With longrope, the short context's positions come first, and any further rows count from 0 again."""
    base = _base(rope)
    if isinstance(scaling := rope.scaling, LongScaling):
        short = scaling.original_context
        _fill(table[:short], base / torch.tensor(scaling.short_factors), scaling.amplitude)
        _fill(table[short:], base / torch.tensor(scaling.long_factors), scaling.amplitude)
    else:
        _fill(table, _scaled(rope, base), _amplitude(rope), rope.query_scaling)


def mrope_rows(rope: Rope, sections: Sequence[int], is_interleaved: bool, positions: Tensor) -> Tensor:
    """Qwen's, from [3, tokens]. Each pair of dimensions turns with the time, the height or the width."""
    pairs = torch.arange(rope.width // 2)
    if is_interleaved:
        axes = pairs % 3 * (pairs // 3 < torch.tensor(sections[:3])[pairs % 3])
    else:
        axes = torch.bucketize(pairs, torch.tensor(sections[:2]).cumsum(0), right=True)
    angles = positions[axes].T.float() * _scaled(rope, _base(rope))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _amplitude(rope)


def _base(rope: Rope) -> Tensor:
    base: Tensor = 1 / rope.theta ** (torch.arange(0, rope.width, 2).float() / rope.width)
    return base


def _amplitude(rope: Rope) -> float:
    return rope.scaling.amplitude if isinstance(rope.scaling, YarnScaling) else 1.0


def _fill(table: Tensor, frequencies: Tensor, amplitude: float, queries: QueryScaling | None = None) -> None:
    for first in range(0, len(table), _POSITIONS_AT_A_TIME):
        rows = table[first : first + _POSITIONS_AT_A_TIME]
        positions = torch.arange(first, first + len(rows)).unsqueeze(1)
        angles = positions.float() * frequencies
        columns = [angles.cos() * amplitude, angles.sin() * amplitude]
        if queries is not None:
            columns.append(1 + queries.beta * ((positions + queries.offset) // queries.period).log1p())
        rows.copy_(torch.cat(columns, dim=1))


def _scaled(rope: Rope, base: Tensor) -> Tensor:
    """Each scaling slows the low frequencies by its factor; they differ in which count as low."""
    match scaling := rope.scaling:
        case None:
            return base
        case LinearScaling():
            slowed = torch.ones_like(base)
        case ProportionalScaling():
            return base / scaling.factor * (torch.arange(len(base)) < int(scaling.share * rope.width // 2))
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
        case _:
            raise NotImplementedError(str(scaling))
    return base * (1 - slowed) + base / scaling.factor * slowed


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    return ((values - start) / ((end - start) or 1e-3)).clamp(0, 1)
