"""Offloaded experts. The CPU computes them while the GPU computes the layer's others."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from xpu_llm.backends.faults import is_device_lost, is_out_of_memory
from xpu_llm.backends.offloading import OffloadingBackend
from xpu_llm.layers.moe import MoE
from xpu_llm.memory.buffers.offloaded import LEAST_STREAMED_TOKENS
from xpu_llm.models.context import ForwardContext
from xpu_llm.models.offload.context import CpuContext, Crossing
from xpu_llm.models.offload.placement import ExpertPlacement
from xpu_llm.models.offload.streaming import ExpertStream

_TOLERANCE = 0.05  # the CPU and the GPU each round their activations

_log = logging.getLogger(__name__)


class CpuExperts:
    """Creating it overwrites activations."""

    def __init__(self, context: ForwardContext, gpu: OffloadingBackend, on_cpu: CpuContext) -> None:
        specs = {
            index: layer.feed_forward
            for index, layer in context.shard.layers.items()
            if layer.cpu_experts and isinstance(layer.feed_forward, MoE)
        }
        first = next(iter(specs))
        self._on_cpu, self._count = on_cpu, context.count.numpy()
        self._gpu_scores, self._scores = (own.buffers(specs[first])[-1] for own in (context, on_cpu))
        self._results = context.tensors["step.offloaded"]
        self._inputs = Crossing(context, gpu, context.normed, (self._gpu_scores, self._scores))
        self._upload_results = gpu.row_copier(context.count, (on_cpu.hidden, self._results))
        self._products = {
            index: on_cpu.ops.record(partial(self._product_ops, spec, index)) for index, spec in specs.items()
        }
        self.placement = ExpertPlacement(context, gpu, specs, self._scores.numpy())
        self.least_streamed_tokens = math.inf  # in a step
        if context.limits.parallel.offload.streams:
            try:
                self._stream = ExpertStream(context, gpu, specs)
                self.least_streamed_tokens = self._where_streaming_wins(first, specs[first].results(context))
            except RuntimeError as error:
                if is_device_lost(error) or is_out_of_memory(error):
                    raise
                _log.warning(
                    "Warning: streaming experts failed the self-check, so prompts are slower: %s.", error
                )

    def hand_over(self, context: ForwardContext) -> None:
        """Among a layer's ops: after the router, and before the GPU's own experts."""
        context.ops.between(partial(self._fetch, context.layer))

    def add_results(self, context: ForwardContext, out: Tensor) -> None:
        """After them. The GPU has those in its queue by then, and works on them meanwhile."""
        context.ops.between(partial(self._compute, context.layer))
        context.ops.add(context.count, self._results, out)

    def _fetch(self, layer: int) -> None:
        if self._count[0] >= self.least_streamed_tokens:
            self._stream.prefetch(layer)
        else:
            self._inputs.to_cpu(self._on_cpu.normed)

    def _compute(self, layer: int) -> None:
        if (tokens := self._count[0]) >= self.least_streamed_tokens:
            self._stream.add_experts(layer)
            self._results[:tokens].zero_()
        else:
            self._compute_on_cpu(layer)
            self._upload_results()
            self.placement.count(layer, tokens)

    def _compute_on_cpu(self, layer: int) -> None:
        self._on_cpu.hidden[: self._count[0]].zero_()
        self._products[layer]()

    def _product_ops(self, spec: MoE, layer: int) -> None:
        context = replace(self._on_cpu, layer=layer)
        for some in spec.slabs(context, on_cpu=True):
            some.add(context, self._scores, context.hidden)

    def _where_streaming_wins(self, layer: int, hidden: Tensor) -> float:
        """Times both ways on one layer, in ever larger steps, and compares their results."""
        capacity = len(hidden)
        random = torch.Generator().manual_seed(0)
        self._count[0] = capacity
        self._gpu_scores.copy_(self._scores.normal_(generator=random))
        self._inputs.to_gpu(self._on_cpu.normed.normal_(generator=random))
        doublings = range((capacity // LEAST_STREAMED_TOKENS).bit_length())
        for tokens in sorted({capacity, *(LEAST_STREAMED_TOKENS << times for times in doublings)}):
            self._count[0] = tokens
            hidden[:tokens].zero_()
            self._inputs.to_cpu(self._on_cpu.normed)
            cpu_seconds = _seconds(partial(self._compute_on_cpu, layer))
            gpu_seconds = _seconds(partial(self._stream.add_experts, layer, fetches_next=False))
            probes = slice(tokens - LEAST_STREAMED_TOKENS, tokens)
            found, expected = hidden[probes].to("cpu", copy=True).float(), self._on_cpu.hidden[probes]
            if (
                not (error := float((found - expected).norm() / expected.norm().clamp(min=1e-12)))
                <= _TOLERANCE
            ):
                raise RuntimeError(f"its result is off by {error:.2%}")
            if gpu_seconds < cpu_seconds:
                return tokens
        return math.inf


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
