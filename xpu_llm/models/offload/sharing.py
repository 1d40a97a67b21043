"""Gives a loaded decoder the CPU's side."""

from dataclasses import replace

from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.offloading import OffloadingBackend
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.offload.context import CpuContext
from xpu_llm.models.offload.experts import CpuExperts
from xpu_llm.models.offload.layers import record_cpu_layers

# Longer than a GPU takes for its part of a layer. Waking a thread can take as long as the experts do.
_AWAKE_MICROSECONDS = 2000


def share_with_cpu(decoder: Decoder, gpu: Backend) -> Backend | None:
    """Returns the CPU's backend, if anything is offloaded. It overwrites activations."""
    layers = decoder.shard.layers.values()
    if not any(layer.is_on_cpu or layer.cpu_experts for layer in layers):
        return None
    assert isinstance(gpu, OffloadingBackend)
    cpu = CpuBackend(decoder.limits.threads, gpu.progress)
    cpu.finish_loading()
    cpu.stay_awake(_AWAKE_MICROSECONDS)
    on_cpu = CpuContext.beside(decoder.context, gpu, cpu)
    if any(layer.is_on_cpu for layer in layers):
        decoder.run_cpu_layers = record_cpu_layers(on_cpu)
    else:
        decoder.context = replace(decoder.context, cpu_experts=CpuExperts(decoder.context, gpu, on_cpu))
    return cpu
