"""transformers maps a checkpoint into memory. Its pages stay with the process once read, unless dropped."""

import ctypes
import mmap
from bisect import bisect_right
from pathlib import Path

from torch import Tensor

from xpu_llm.base.sizes import round_up

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class MappedFiles:
    """Knows the mappings of this moment. Any tensor given to it must have existed by then."""

    def __init__(self) -> None:
        lines = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
        self._ranges = [
            (int(start, 16), int(end, 16))
            for span, permissions, _, _, inode, *_ in lines
            if inode != b"0" and permissions.endswith(b"p")
            for start, end in [span.split(b"-")]
        ]

    def release(self, tensor: Tensor) -> None:
        """Drops its pages if they are a file's. Changes that were made to it are lost."""
        start = tensor.data_ptr()
        index = bisect_right(self._ranges, start, key=lambda span: span[0]) - 1
        is_dense = tensor.is_contiguous() or (tensor.dim() == 2 and tensor.T.is_contiguous())
        if is_dense and index >= 0 and (end := start + tensor.nbytes) <= self._ranges[index][1]:
            first, last = round_up(start, mmap.PAGESIZE), end - end % mmap.PAGESIZE
            if first < last:
                _madvise(first, last - first, mmap.MADV_DONTNEED)
