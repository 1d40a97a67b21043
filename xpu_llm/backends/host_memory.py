"""Allocates a table's buffers in main memory."""

import contextlib
import mmap
from collections.abc import Sequence
from ctypes import c_int64

import torch
from torch import Tensor

from xpu_llm.base.sizes import MIB, round_up
from xpu_llm.memory.buffer import Buffer
from xpu_llm.spec.backends import BackendTraits

_TOUCHED_AT_ONCE_BYTES = 256 * MIB


def allocate_on_host(
    buffers: Sequence[Buffer], traits: BackendTraits, progress: c_int64
) -> dict[str, Tensor]:
    """One mapping for all, which returns to the system when the last of its tensors is dropped."""
    sizes = [round_up(buffer.bytes, traits.alignment_bytes) for buffer in buffers]
    mapping = mmap.mmap(-1, max(sum(sizes), 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Each token reads all the weights; with small pages that is a TLB miss every 4 KiB.
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    for piece in memory.split(_TOUCHED_AT_ONCE_BYTES):
        # If the pages are not to be had, fail now and not in mid-reply. So many writes make torch
        # use all its threads, and the system's clearing of the pages is what takes the time.
        piece[:: mmap.PAGESIZE // 4] = 0
        progress.value += 1
    tensors, offset = {}, 0
    for buffer, size in zip(buffers, sizes, strict=True):
        piece = memory[offset : offset + buffer.bytes]
        tensors[buffer.name] = piece.view(getattr(torch, buffer.dtype)).view(buffer.shape)
        offset += size
    return tensors
