"""The OpenCL kernels on this machine's GPU if it has one, and otherwise on a CPU runtime."""

import functools
import os
from ctypes import c_int64
from dataclasses import replace

import pytest
import torch

from xpu_llm.backends.calls import Recorder
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.opencl.candidates import VARIANT_VARIABLE, variants_of
from xpu_llm.backends.opencl.commands import Commands, When
from xpu_llm.backends.opencl.device import open_device
from xpu_llm.backends.opencl.lowering.calls import lower
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.packing import PanelLayout
from xpu_llm.backends.opencl.programs import Programs
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.backends.opencl.variants import DP4A, DPAS, PLAIN, emulated
from xpu_llm.backends.selfcheck.autotune_cache import AutotuneCache
from xpu_llm.backends.selfcheck.trials import size_of
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import GIB
from xpu_llm.platforms.hardware import may_have_gpu
from xpu_llm.platforms.present_gpus import usable_gpus

_ALL = PLAIN, *DP4A.values(), *DPAS.values(), *map(emulated, DPAS.values())
VARIANTS = {variant.name: variant for variant in _ALL}
ON_THE_CPU = ("--device", "cpu", "--backend", "opencl")


@functools.cache
def present_card():
    kinds = ("xpu", "cuda", "cpu") if may_have_gpu() else ("cpu",)
    gpu = next((gpu for kind in kinds for gpu in usable_gpus(kind, "OpenCL")), None)
    if gpu is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs an OpenCL runtime")
    return replace(gpu, memory_bytes=4 * GIB)


class VariantBackend(Recorder, PanelLayout, Backend):
    """Takes operands in the host's memory, copies them to the device for each op, and copies them back."""

    traits = OPENCL

    def __init__(self, name, size=None):
        """With `size`, every call gets that size's tiles."""
        self.progress, self.variant, self.size = c_int64(), VARIANTS[name], size
        self.device = open_device(present_card())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(VARIANT_VARIABLE, name)
            try:
                variants_of(self.device.device)
            except InputError as error:
                pytest.skip(str(error))
        self.programs = _programs(self.device)

    def receive(self, call):
        if not (rows := int(call.count)):
            return
        copies, twins = {}, {}

        def there(tensor):
            """With the whole of its storage, so that strides and overlaps stay as they are."""
            storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            if storage.data_ptr() not in copies:
                memory = self.device.allocate(len(storage) + -len(storage) % 4 or 4)
                memory[: len(storage)] = storage
                copies[storage.data_ptr()] = storage, memory
            memory = copies[storage.data_ptr()][1].view(tensor.dtype)
            twins[id(tensor)] = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            return tensor

        call.with_tensors(there)
        commands = Commands(self.device, self.programs, lambda tensor: twins[id(tensor)], self.progress)
        for launch in lower(call, Step(self.variant, self.size or size_of(rows), rows)):
            commands.launch(launch, When(call.count))
        commands.finish()
        commands()
        for storage, memory in copies.values():
            storage.copy_(memory[: len(storage)])


@functools.cache
def _programs(device):
    return Programs(device, AutotuneCache([]).path.with_name("opencl"), c_int64())
