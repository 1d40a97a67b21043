"""For backends whose cache lies in the order of its shape."""

from ctypes import c_int64

from torch import Tensor

from xpu_llm.backends.interface import BlockCopies


def copy_plain_blocks(
    copies: BlockCopies, block_size: int, source: Tensor, target: Tensor, progress: c_int64
) -> None:
    for pair in range(int(copies.count)):
        read, written = (int(b[pair]) * block_size for b in (copies.source_blocks, copies.target_blocks))
        target[:, :, written : written + block_size] = source[:, :, read : read + block_size]
        progress.value += 1
