"""The native kernels between torch's own ops.

A model calls this hundreds of times a token, each time with caches that the weights have just flushed,
so it fills the C structures directly.
"""

import ctypes
import threading
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from xpu_llm.backends.cpu import abi, packing
from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.cpu.library import Kernels, chosen_library
from xpu_llm.backends.cpu.packing import PanelLayout
from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.standalone import Standalone
from xpu_llm.memory.buffer import Buffer, Kind

_library = cache(chosen_library)


@cache
def _torch_team() -> int | None:
    """The entry to the OpenMP runtime that torch has loaded, if it has one."""
    try:
        torch_library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return ctypes.cast(torch_library.GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def backend_on_torch_threads() -> CpuBackend:
    return CpuBackend(torch.get_num_threads(), ctypes.c_int64(), _library(), _torch_team())


def in_float32(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


class CpuStandalone(PanelLayout, Standalone):
    traits = CPU

    def __init__(self) -> None:
        self._local = threading.local()

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        inputs, tokens = in_float32(x), x.numel() // weight.columns
        out = inputs.new_empty(*x.shape[:-1], weight.rows)
        scratch = inputs.new_empty(CPU.linear_scratch_bytes(weight.format, tokens, weight.columns) // 4)
        bias = None if bias is None else in_float32(bias)
        pointer = None if bias is None else bias.data_ptr()
        operands = inputs.data_ptr(), packing.describe(weight), pointer, False, scratch.data_ptr()
        self._run("linear", tokens, *operands, out.data_ptr(), weight.rows)
        return out.to(x.dtype)

    def embed(self, token_ids: Tensor, table: Matrix, dtype: torch.dtype) -> Tensor:
        ids = token_ids.int().contiguous()
        out = ids.new_empty(len(ids), table.columns, dtype=torch.float32)
        self._run("embed", len(ids), ids.data_ptr(), packing.describe(table), out.data_ptr(), 1.0, 0)
        return out.to(dtype)

    def _allocate(self, size: int) -> Tensor:
        return allocate_on_host([Buffer("matrix", Kind.WEIGHTS, (size,))], CPU, ctypes.c_int64())["matrix"]

    def _run(self, op: str, rows: int, *operands: object) -> None:
        kernels, count = self._kernels(), ctypes.c_int32(rows)
        arguments = abi.arguments_of(op)(ctypes.addressof(count), *operands)
        getattr(kernels.library, f"xl_{op}")(ctypes.c_void_p(kernels.pool), ctypes.byref(arguments))

    def _kernels(self) -> Kernels:
        """A pool takes one caller at a time, so each thread has its own. It follows torch.set_num_threads."""
        kernels: Kernels | None = getattr(self._local, "kernels", None)
        if kernels is None or kernels.threads != torch.get_num_threads():
            kernels = Kernels(_library(), torch.get_num_threads(), ctypes.c_int64(), _torch_team())
            self._local.kernels = kernels
        return kernels
