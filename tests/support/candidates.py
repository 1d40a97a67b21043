"""One of the GPU backend's candidates as a backend of its own, for the conformance suite."""

from ctypes import c_int64

import torch

from xpu_llm.backends.calls import Recorder
from xpu_llm.backends.gpu.backend import tiles_for
from xpu_llm.backends.gpu.compiled_ops import CompiledOps
from xpu_llm.backends.gpu.library_ops import FusedAttention, Ipex
from xpu_llm.backends.gpu.plane_ops import PlaneOps
from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.backends.triton.interpreted import InterpretedBackend
from xpu_llm.platforms.torch_build import ipex_is_usable

PRESENT_GPU = next((kind for kind in ("xpu", "cuda") if getattr(torch, kind).is_available()), None)


def candidate_names(place):
    return (
        ["torch", "compiled" if place == "cuda" else "fused"]
        + ["compiled"] * (place == "xpu")
        + ["ipex"] * ipex_is_usable()
    )


class CandidateBackend(Recorder, InterpretedBackend):
    """Takes operands in the host's memory, copies them to the device for each op, and copies them back."""

    traits = GPU

    def __init__(self, name, place):
        self._receive, self.progress, self._place = self._run_there, c_int64(), place
        self._ops = {
            "torch": PlaneOps,
            "fused": lambda view: FusedAttention(view, None),
            "ipex": Ipex,
            "compiled": lambda view: CompiledOps(
                view, tiles_for(place, getattr(torch, place).get_device_properties(0)), self.progress
            ),
        }[name](HostView())

    def _run_there(self, call):
        copies = {}

        def there(tensor):
            """With the whole of its storage, so that strides and overlaps stay as they are."""
            storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            _, copy = copies.setdefault(storage.data_ptr(), (storage, storage.to(self._place)))
            return copy.new_empty(0, dtype=tensor.dtype).set_(
                copy.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )

        call.with_tensors(there).run(self._ops)
        for original, copy in copies.values():
            original.copy_(copy)
        self.progress.value += 1
