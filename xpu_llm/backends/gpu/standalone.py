"""Matmuls on a GPU for torch modules. Each kind passes the self-check when it first occurs."""

import contextlib
import threading
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.gpu.backend import autotune_cache_for, tiles_for
from xpu_llm.backends.gpu.candidates import TorchCandidate, candidates, last_resort
from xpu_llm.backends.gpu.library_ops import INT4_ZERO_POINT
from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.ops import Matrix, Ops
from xpu_llm.backends.selfcheck.self_check import SelfCheck
from xpu_llm.backends.selfcheck.trials import Trial, size_of
from xpu_llm.backends.standalone import Standalone
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.backends.triton.packing import PlaneLayout
from xpu_llm.quant.formats import WeightFormat

_MOST_OF_AN_INTEL_GPU = 0.95


class GpuStandalone(PlaneLayout, Standalone):
    traits = GPU

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, getattr(torch, device.type)
        # An allocation beyond the GPU's memory can hang the host, so torch must refuse it first.
        if device.type == "xpu" and hasattr(self._api, "get_per_process_memory_fraction"):
            share = min(self._api.get_per_process_memory_fraction(device.index), _MOST_OF_AN_INTEL_GPU)
            self._api.set_per_process_memory_fraction(share, device.index)
        properties = self._api.get_device_properties(device.index)
        self._view = HostView()
        self._zero_points = torch.zeros(1, dtype=torch.int8, device=device)
        self._plain = last_resort(self._view)
        tiles = tiles_for(device.type, properties, in_graphs=False)
        found = candidates(device.type, tiles, self._view, self._zero_points, c_int64())
        self._check = SelfCheck(
            list(found), self._plain, self._try, autotune_cache_for(properties), thorough=False
        )
        self._checking = threading.Lock()
        self._chosen: dict[tuple[object, ...], Ops] = {}
        self._counts: dict[int, Tensor] = {}
        self._has_peers = self._api.device_count() > 1

    def empty_matrix(self, format: WeightFormat, rows: int, columns: int) -> Matrix:
        size = max(GPU.zero_point_bytes(format, rows, columns), len(self._zero_points))
        self._zero_points.resize_(size).fill_(INT4_ZERO_POINT)
        return super().empty_matrix(format, rows, columns)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        inputs = x.reshape(-1, weight.columns).contiguous()
        key = weight.format, weight.rows, weight.columns, x.dtype, bias is None, size_of(len(inputs))
        # Triton launches on the current GPU, wherever its operands are.
        with self._api.device(self._device.index) if self._has_peers else contextlib.nullcontext():
            if key not in self._chosen:
                self._chosen[key] = self._choose(inputs, weight, bias)
            operands = self._operands(inputs, weight, bias)
            self._chosen[key].linear(self._count(len(inputs)), **operands)
        out: Tensor = operands["out"]
        return out.view(*x.shape[:-1], weight.rows)

    def embed(self, token_ids: Tensor, table: Matrix, dtype: torch.dtype) -> Tensor:
        out = torch.empty(len(token_ids), table.columns, dtype=dtype, device=self._device)
        self._plain.ops.embed(self._count(len(token_ids)), token_ids, table, out)
        return out

    def _allocate(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self._device)

    def _operands(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> dict[str, Any]:
        scratch = x.new_empty(GPU.linear_scratch_bytes(weight.format, *x.shape), dtype=torch.uint8)
        out = x.new_empty(len(x), weight.rows)
        return {"x": x, "weight": weight, "bias": bias, "scratch": scratch, "out": out}

    def _count(self, rows: int) -> Tensor:
        if rows not in self._counts:
            count = torch.full((1,), rows, dtype=torch.int32, device=self._device)
            self._view.pair(self._counts.setdefault(rows, count), torch.tensor([rows], device="cpu"))
        return self._counts[rows]

    def _choose(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Ops:
        size = size_of(len(x))
        with self._checking, torch.no_grad():
            operands = self._operands(x[: size.tried].clone(), weight, bias)
            call = Call("linear", {"count": torch.zeros(1, dtype=torch.int32, device="cpu"), **operands})
            self._check.decide(Trial(self.unpack, c_int64(), call, size, {}))
            return self._check.chosen(call, len(x)).ops

    def _try(self, candidate: TorchCandidate, call: Call, repeats: int) -> None:
        on_gpu = Call(call.op, call.operands | {"count": self._count(int(call.count))})
        for _ in range(repeats):
            on_gpu.run(candidate.ops)
        self._api.synchronize()
