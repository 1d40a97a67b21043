"""What the rotated formats know of a matrix's inputs.

A matrix W is held as W / s, and multiplies x * s. The column scales s make the large inputs smaller, so their
weights are held more finely. Each group of both then goes through the Hadamard transform, which keeps their
product and leaves neither with outliers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from xpu_llm.base.sizes import DIRECTIONS

# Of the mean column's size: what is assumed for a column that the text left silent.
_LEAST_SIZE = 0.1
# A column's scale is its size to minus this power. More error feedback favours a lower one.
_BALANCE = 0.4
_TRUST = 0.6  # in the directions' strength, since another text has partly other ones
_EXTRA_DIRECTIONS = 16  # searched beside those that are kept
_POWER_STEPS = 2


@dataclass(frozen=True)
class InputSummary:
    column_scales: Tensor  # float32 [columns]
    # Float32 [DIRECTIONS or 0, columns]. A row's errors e cost about |e|² + |directions @ e|².
    directions: Tensor

    @classmethod
    def unknown(cls, columns: int) -> "InputSummary":
        return cls(_signs(columns), torch.empty(0, columns))

    def cut(self, columns: range) -> "InputSummary":
        own = slice(columns.start, columns.stop)
        return InputSummary(self.column_scales[own], self.directions[:, own])


@contextmanager
def one_thread() -> Iterator[None]:
    """torch's sums depend on its threads, and the weights must not."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def column_scales(sizes: Tensor) -> Tensor:
    """From each column's root mean square."""
    if not (mean := float(sizes.mean())):
        return _signs(len(sizes))
    scales = (sizes / mean).square_().add_(_LEAST_SIZE**2).pow_(-_BALANCE / 2)
    # In 16 bits, so that a type which a program casts them to keeps them.
    return scales.div_(scales.median()).bfloat16().float() * _signs(len(sizes))


def summarize(inputs: Tensor) -> InputSummary:
    """From float32 [tokens, columns], all finite."""
    scales = column_scales(torch.linalg.vector_norm(inputs, dim=0))
    if min(inputs.shape) < 2 * DIRECTIONS:
        return InputSummary(scales, torch.empty(0, len(scales)))
    # A few steps of the power method find the strongest directions well enough.
    draws = torch.randn(
        len(inputs), DIRECTIONS + _EXTRA_DIRECTIONS, generator=torch.Generator().manual_seed(0)
    )
    for _ in range(_POWER_STEPS):
        found = torch.linalg.qr((draws.T @ inputs * scales).T).Q
        draws = torch.linalg.qr(inputs @ (found * scales[:, None])).Q
    along = (draws.T @ inputs * scales).double()
    energies, mixes = (part[..., -DIRECTIONS:] for part in torch.linalg.eigh(along @ along.T))
    total = torch.linalg.vector_norm(inputs, dim=0).mul_(scales).double().square().sum()
    rest = torch.maximum(total - energies.sum(), total * 1e-6) / len(scales)
    directions = (mixes.T @ along * (_TRUST / rest.sqrt())).nan_to_num_(0, 0, 0)
    return InputSummary(scales, directions.bfloat16().float())


def _signs(columns: int) -> Tensor:
    """Without them, inputs that all have one sign would gather in one place of each group."""
    mixed = torch.arange(columns) * 0x9E3779B1 & 0xFFFFFFFF
    return 1 - 2 * ((mixed ^ mixed >> 15) * 0x2C1B3C6D >> 24 & 1).float()
