"""Groups a table's buffers into the allocations that the planner has counted for a GPU."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from xpu_llm.base.sizes import round_up
from xpu_llm.memory.buffer import Buffer
from xpu_llm.spec.backends import BackendTraits


def padded_bytes(buffer: Buffer, traits: BackendTraits) -> int:
    return round_up(buffer.bytes, traits.alignment_bytes)


def allocations(buffers: Sequence[Buffer], traits: BackendTraits) -> Iterator[tuple[list[Buffer], int]]:
    """Each with its size. The shared ones together make whole pages."""
    assert traits.own_allocation_bytes is not None
    assert traits.most_shared_bytes is not None
    shared: list[Buffer] = []
    shared_bytes = earlier_bytes = 0
    for buffer in buffers:
        if buffer.bytes >= traits.own_allocation_bytes:
            yield [buffer], round_up(buffer.bytes, traits.page_bytes)
            continue
        if shared_bytes + padded_bytes(buffer, traits) > traits.most_shared_bytes:
            yield shared, shared_bytes
            shared, shared_bytes, earlier_bytes = [], 0, earlier_bytes + shared_bytes
        shared.append(buffer)
        shared_bytes += padded_bytes(buffer, traits)
    if shared:
        yield shared, round_up(earlier_bytes + shared_bytes, traits.page_bytes) - earlier_bytes


def is_towers(buffer: Buffer) -> bool:
    """A vision tower's inputs lie apart from the decoder's, so that neither's step uploads the other's."""
    return buffer.name.startswith("vision.")


def bytes_around(tensors: Sequence[Tensor]) -> slice:
    """From the first to the last of some tensors that were carved from one allocation."""
    starts = [int(tensor.storage_offset()) * tensor.itemsize for tensor in tensors]
    ends = [start + tensor.nbytes for start, tensor in zip(starts, tensors, strict=True)]
    return slice(min(starts, default=0), max(ends, default=0))


def carve(memory: Tensor, group: Sequence[Buffer], traits: BackendTraits) -> dict[str, Tensor]:
    tensors, offset = {}, 0
    for buffer in group:
        piece = memory.narrow(0, offset, buffer.bytes)
        tensors[buffer.name] = piece.view(getattr(torch, buffer.dtype)).view(buffer.shape)
        offset += padded_bytes(buffer, traits)
    return tensors
