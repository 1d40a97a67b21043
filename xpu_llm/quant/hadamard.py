"""The orthonormal Walsh-Hadamard transform, which is its own inverse."""

import torch
from torch import Tensor


def hadamard(values: Tensor) -> Tensor:
    """Float32, along the last axis, in stretches of the largest power of two that divides it."""
    length, result = values.shape[-1] & -values.shape[-1], values.float()
    for power in range(length.bit_length() - 1):
        low, high = result.unflatten(-1, (-1, 2, 1 << power)).unbind(-2)
        result = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return result.mul(length**-0.5)
