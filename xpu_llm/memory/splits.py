"""Which weights a GPU leaves to the CPU, from none to all that it can."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from xpu_llm.base.run import Offload
from xpu_llm.base.search import largest
from xpu_llm.base.sizes import ceil_div
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.spec.shards import shard_shapes
from xpu_llm.spec.weights import layer_weights


@dataclass(frozen=True)
class Splits:
    """A split is known by its count: of experts over all layers, or in a dense model of layers."""

    config: RunConfig

    @property
    def is_possible(self) -> bool:
        model = self.config.model
        can_split = any(model.experts) or model.passes_only_hidden
        return can_split and self.config.traits.host is not None and not self.config.budget.is_one_memory

    @property
    def is_open(self) -> bool:
        """Whether the planner may choose. Dense layers on the CPU are too slow to choose unasked."""
        asked = self.config.limits
        is_given = asked.offload_bytes is not None or asked.cpu_moe_layers is not None
        return self.is_possible and any(self.config.model.experts) and not is_given

    @cached_property
    def most(self) -> int:
        return sum(self.config.model.experts) or len(self.config.model.layers)

    @cached_property
    def given(self) -> Offload:
        asked = self.config.limits
        if self.is_possible and (layers := asked.cpu_moe_layers):
            return Offload(tuple(count * (at < layers) for at, count in enumerate(self.config.model.experts)))
        if self.is_possible and (size := asked.offload_bytes):
            return self.at(largest(0, self.most, lambda count: max(self.bytes_by_stage(count)) <= size))
        return Offload()

    def at(self, count: int) -> Offload:
        """Each stage gives up the same share."""
        experts, parallel = self.config.model.experts, self.config.limits.parallel
        stages = [parallel.layers_of(stage, len(experts)) for stage in range(parallel.pipeline)]
        if not any(experts):
            firsts = (stage[: ceil_div(len(stage) * count, self.most)] for stage in stages)
            return Offload(layers=tuple(index for first in firsts for index in first))
        held = ([experts[index] for index in stage] for stage in stages)
        counts = tuple(n for own in held for n in _spread(own, ceil_div(sum(own) * count, self.most)))
        return Offload(counts if count else ())

    def bytes_by_stage(self, count: int) -> list[int]:
        """In main memory, for the rank of each stage that has the most."""
        model, cpu = self.config.model, self.config.traits.host
        assert cpu is not None
        precision = self.config.precision.resolve(model.dtype, model.stored)
        parallel = replace(self.config.limits.parallel, offload=self.at(count))
        sizes = [0] * parallel.pipeline
        for shard in shard_shapes(model, precision, parallel):
            size = sum(
                cpu.matrix_bytes(weight.format, weight.cpu_rows, weight.columns) * len(indices)
                for layer, indices in shard.layers.items()
                for weight in layer_weights(layer, model.hidden_size, precision)
                if weight.format and weight.cpu_rows
            )
            sizes[shard.stage] = max(sizes[shard.stage], size)
        return sizes

    def least(self, plan_with: Callable[[Offload], Plan]) -> Plan:
        """The plan that offloads just enough for the GPUs to hold the rest, or else all that it can."""
        count, planned = 0, plan_with(Offload())
        while not planned.fits_device and count < self.most:
            excess = planned.device.peak_bytes - planned.budget.device_bytes
            movable = self._movable_bytes[planned.fullest_shard.stage]
            count = min(self.most, count + ceil_div(excess * self.most, movable or 1))
            planned = plan_with(self.at(count))
        return planned

    @cached_property
    def _movable_bytes(self) -> list[int]:
        return self.bytes_by_stage(self.most)


def _spread(experts: list[int], count: int) -> list[int]:
    """A layer's less used half is cheap to give up, and each layer that gives up any pays for a handover."""
    halves = [held // 2 for held in experts]
    counts = [held * count // sum(experts) for held in experts] if count > sum(halves) else [0] * len(experts)
    bounds = (
        [min(held, n + 1) for held, n in zip(experts, counts, strict=True)] if count > sum(halves) else halves
    )
    left = count - sum(counts)
    for index, bound in enumerate(bounds):
        more = min(left, bound - counts[index])
        counts[index], left = counts[index] + more, left - more
    return counts
