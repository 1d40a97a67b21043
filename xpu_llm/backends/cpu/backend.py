"""The C++ kernels as a backend. A recording is an array of calls that one call replays."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.cpu import abi
from xpu_llm.backends.cpu.arguments import KERNELS, arguments
from xpu_llm.backends.cpu.library import Kernels, chosen_library
from xpu_llm.backends.cpu.packing import PanelLayout
from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import BlockCopies
from xpu_llm.backends.torch_ops import TorchOps
from xpu_llm.quant.formats import SYM_INT4, SYM_INT8, WeightFormat


class _Recording:
    def __init__(self, kernels: Kernels, calls: Sequence[Call]) -> None:
        self._kernels = kernels
        self._alive = [(call, arguments(call, kernels)) for call in calls]
        self._calls = (abi.Call * len(calls))()
        for entry, (call, structure) in zip(self._calls, self._alive, strict=True):
            entry.op = ctypes.cast(getattr(kernels.library, f"xl_{call.op}"), ctypes.c_void_p)
            entry.args = ctypes.addressof(structure)

    def __call__(self) -> None:
        self._kernels.library.xl_replay(self._kernels.pool, self._calls, len(self._calls))


class CpuBackend(Recorder, PanelLayout, Backend):
    traits = CPU

    def __init__(
        self, threads: int, progress: ctypes.c_int64, library: Path | None = None, team: int | None = None
    ) -> None:
        self.progress = progress
        self._kernels = Kernels(library or chosen_library(), threads, progress, team)
        self._recorded: list[Call] | None = None
        self.description = f"native {self._kernels.instruction_set} kernels, {threads} threads"

    def receive(self, call: Call) -> None:
        if self._recorded is None:
            self._replay_of([call])()
        else:
            self._recorded.append(call)

    def quantize(self, format: WeightFormat, weight: Tensor) -> Tensor:
        (rows, columns), size = weight.shape, format.group_size
        encoding = abi.ENCODINGS.get(str(weight.dtype).removeprefix("torch."))
        if (
            format.name not in (SYM_INT4.name, SYM_INT8.name)
            or not size
            or columns % size
            or encoding is None
        ):
            return super().quantize(format, weight)
        out = torch.empty(rows, format.row_bytes(columns), dtype=torch.uint8)
        floats = {"weights": weight.contiguous().view(torch.uint8), "encoding": encoding}
        self.receive(
            Call("quantize", floats | {"groups": weight.numel() // size, "format": format, "out": out})
        )
        return out

    def finish_loading(self) -> None:
        torch.set_num_threads(1)  # its threads would spin against the pool's after each small copy

    def stay_awake(self, microseconds: int) -> None:
        """Its threads wait so long for the next op before they sleep."""
        self._kernels.library.xl_pool_spin_for(self._kernels.pool, microseconds)

    def copy_blocks(self, copies: BlockCopies, block_size: int, source: Tensor, target: Tensor) -> None:
        operands = {"copies": copies, "block_size": block_size, "source": source, "target": target}
        self.receive(Call("copy_blocks", operands))

    def record(self, ops: Callable[[], None]) -> Callable[[], None]:
        self._recorded = []
        try:
            ops()
            return self._replay_of(self._recorded)
        finally:
            self._recorded = None

    def _replay_of(self, calls: Sequence[Call]) -> Callable[[], None]:
        segments: list[Callable[[], object]] = []
        for has_kernel, run in groupby(calls, key=lambda call: call.op in KERNELS):
            if has_kernel:
                segments.append(_Recording(self._kernels, list(run)))
            else:
                segments += (partial(getattr(TorchOps, call.op), self, **call.operands) for call in run)

        def replay() -> None:
            for segment in segments:
                segment()

        return replay
