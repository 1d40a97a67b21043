"""The cache of every backend but the CPU's: in the order of its shape.

With integers, a head has all its codes as [slot, dimension], and then each slot's bfloat16 scale.
"""

import torch
from torch import Tensor

from xpu_llm.layers.caches import scale_elements

_LEAST_SCALE = 1e-30
_INT16_LENGTH = 32000


def float8_as_bytes(cache: Tensor) -> Tensor:
    """Few ops and compilers take 8-bit floats. Any other cache stays as it is."""
    return cache.view(torch.uint8) if cache.itemsize == 1 and cache.is_floating_point() else cache


def planes(cache: Tensor) -> list[Tensor]:
    """Views as [planes, KV heads, slots, ...]: the elements, and any scales."""
    if cache.is_floating_point():
        return [float8_as_bytes(cache)]
    slots, head_dim = cache.shape[2], cache.shape[3] - scale_elements(str(cache.dtype).removeprefix("torch."))
    codes, scales = cache.flatten(2).tensor_split([slots * head_dim], dim=2)
    return [codes.unflatten(2, (slots, head_dim)), scales.view(torch.bfloat16).unsqueeze(3)]


def store(cache: Tensor, slots: Tensor, vectors: Tensor) -> None:
    """`vectors` is [planes, KV heads, tokens, head size]."""
    if cache.dtype == torch.int8:
        scales = (vectors.abs().amax(-1, keepdim=True).float() / 127).bfloat16()
        codes = (vectors / scales.float().clamp(min=_LEAST_SCALE)).round_().clamp_(-127, 127)
        stored = [codes.to(torch.int8), scales]
    elif cache.dtype == torch.int16:
        scales = (vectors.float().norm(dim=-1, keepdim=True) / _INT16_LENGTH).bfloat16()
        stored = [(vectors / scales.float().clamp(min=_LEAST_SCALE)).round_().to(torch.int16), scales]
    elif cache.itemsize == 1:
        most = torch.finfo(cache.dtype).max
        stored = [vectors.clamp(-most, most).to(cache.dtype).view(torch.uint8)]
    else:
        stored = [vectors.to(cache.dtype)]
    for plane, content in zip(planes(cache), stored, strict=True):
        plane.index_copy_(2, slots.long(), content)


def read(cache: Tensor, kind: int, head: int, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys (kind 0) or values (kind -1)."""
    elements, *scales = (plane[kind, head].index_select(0, slots) for plane in planes(cache))
    vectors = elements.view(cache.dtype).to(dtype)
    return vectors.mul_(scales[0]) if scales else vectors


def by_blocks(cache: Tensor, block_size: int) -> list[Tensor]:
    """Its `planes` as [planes, KV heads, blocks, elements]."""
    blocks = cache.shape[2] // block_size
    return [plane[:, :, : blocks * block_size].view(*plane.shape[:2], blocks, -1) for plane in planes(cache)]
