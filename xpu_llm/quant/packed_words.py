"""The ways in which other tools pack codes. Each function gives a byte per code, along the last axis."""

import numpy as np
import torch
from torch import Tensor

# Where AWQ's GEMM layout puts each of eight consecutive codes within their word.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def from_bit_stream(words: Tensor, bits: int, count: int) -> Tensor:
    """GPTQ and compressed-tensors: one code after the other, from the lowest bit of the first word on."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return torch.stack(fields, dim=-1).flatten(-2)[..., :count]
    stream = np.unpackbits(data.numpy(), axis=-1, count=count * bits, bitorder="little")
    codes = np.packbits(stream.reshape(*data.shape[:-1], count, bits), axis=-1, bitorder="little")
    return torch.from_numpy(codes[..., 0])


def from_bit_stream_less_one(words: Tensor, bits: int, count: int) -> Tensor:
    """GPTQ's first format. A word's codes were lessened at once, so a zero borrowed from the next."""
    if 32 % bits:
        return from_bit_stream(words, bits, count) + 1 & (1 << bits) - 1
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return from_bit_stream((words.long() + ones).int(), bits, count)


def from_awq_words(words: Tensor) -> Tensor:
    return torch.stack([(words >> 4 * place & 15).to(torch.uint8) for place in _AWQ_PLACES], -1).flatten(-2)


def from_high_nibble_first(data: Tensor) -> Tensor:
    """bitsandbytes."""
    return torch.stack([data >> 4, data & 15], dim=-1).flatten(-2)
