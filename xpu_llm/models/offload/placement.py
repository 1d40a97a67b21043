"""Keeps the most used experts on the GPU.

Two experts trade their weights and their rows of the router, so the ops need not know who is where.
Where a router chooses among groups, an expert's place is its group, and it stays there.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy
from numpy.typing import NDArray
from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.layers.moe import MoE
from xpu_llm.memory.buffers.offloaded import EXCHANGED_ELEMENTS
from xpu_llm.models.context import ForwardContext
from xpu_llm.models.slabs import Slab, pack_rows, unpack_rows

_STEPS_PER_EXCHANGE = 16  # one takes about as long as a step
_HALF_LIFE_TOKENS = 4096
_COUNTED_TOKENS = 256  # of one step
# An expert displaces one with less than half its uses, and only after so many more: chance must not move it.
_LEAST_LEAD = 64


class ExpertPlacement:
    def __init__(
        self, context: ForwardContext, gpu: Backend, specs: Mapping[int, MoE], scores: NDArray[numpy.float32]
    ) -> None:
        """`scores` are the router's, on the host."""
        self._context, self._gpu, self._specs, self._scores = context, gpu, specs, scores
        layers = context.shard.layers
        self._uses = {
            index: numpy.zeros(spec.count)
            for index, spec in specs.items()
            if layers[index].cpu_experts < spec.held and not (spec.routing and spec.routing.groups > 1)
        }
        self._tokens = dict.fromkeys(self._uses, 0)
        self._steps = 0
        self.exchanges = 0

    def count(self, layer: int, tokens: int) -> None:
        if (uses := self._uses.get(layer)) is None:
            return
        spec, tokens = self._specs[layer], min(tokens, _COUNTED_TOKENS)
        chosen = self._scores[:tokens, : spec.count].argpartition(-spec.active)[:, -spec.active :]
        uses += numpy.bincount(chosen.ravel(), minlength=spec.count)
        halvings, self._tokens[layer] = divmod(self._tokens[layer] + tokens, _HALF_LIFE_TOKENS)
        if halvings:
            uses /= 2

    def between_steps(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_EXCHANGE or not self._uses:
            return
        lead, layer, rare, busy = max(map(self._best_exchange, self._uses))
        if lead >= _LEAST_LEAD:
            self._exchange(layer, rare, busy)

    def _best_exchange(self, layer: int) -> tuple[float, int, int, int]:
        held, uses = self._specs[layer].held_range, self._uses[layer]
        first_on_cpu = held.stop - self._context.shard.layers[layer].cpu_experts
        rare = held.start + int(uses[held.start : first_on_cpu].argmin())
        busy = first_on_cpu + int(uses[first_on_cpu : held.stop].argmax())
        return uses[busy] - 2 * uses[rare], layer, rare, busy

    def _exchange(self, layer: int, one: int, other: int) -> None:
        context, spec, uses = replace(self._context, layer=layer), self._specs[layer], self._uses[layer]
        for slabs in map(context.slabs, ("experts_gate_up", "experts_down")):
            stride = slabs[-1].rows.stop // spec.held
            self._swap_rows(
                slabs, (one - spec.first_held) * stride, (other - spec.first_held) * stride, stride
            )
        self._swap_rows(context.slabs("router"), one, other, 1)
        for vector in map(context.optional_tensor, ("router_bias", "router_offsets", "expert_scales")):
            _swap_entries(vector, spec.count, one, other)
        for matrix, place in product(("experts_gate_up", "experts_down"), ("", ".cpu")):
            biases = context.optional_tensor(f"{matrix}_bias{place}")
            _swap_entries(biases, spec.held, one - spec.first_held, other - spec.first_held)
        for place in ("", ".cpu"):
            scales = context.optional_tensor(f"experts_down_column_scales{place}")
            _swap_entries(scales, spec.held, one - spec.first_held, other - spec.first_held)
        uses[[one, other]] = uses[[other, one]]
        self.exchanges += 1

    def _swap_rows(self, slabs: list[Slab], one: int, other: int, count: int) -> None:
        step = max(1, EXCHANGED_ELEMENTS // slabs[0].matrix.columns)
        for done in range(0, count, step):
            starts, length = (one + done, other + done), min(step, count - done)
            strips = [unpack_rows(self._gpu, slabs, slice(start, start + length)) for start in starts]
            for start, strip in zip(starts, reversed(strips), strict=True):
                pack_rows(self._gpu, slabs, start, strip)
            self._gpu.progress.value += 1


def _swap_entries(vector: Tensor | None, experts: int, one: int, other: int) -> None:
    if vector is not None:
        entries = vector.view(experts, -1)
        first, second = (entries[expert].to("cpu", copy=True) for expert in (one, other))
        entries[one].copy_(second)
        entries[other].copy_(first)
