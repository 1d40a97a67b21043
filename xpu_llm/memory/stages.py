"""Shares a model's layers out over a pipeline's stages, by the memory of their GPUs."""

from dataclasses import replace

from xpu_llm.base.errors import InputError
from xpu_llm.layers.cuts import share
from xpu_llm.memory.buffer import Place
from xpu_llm.memory.plan import RunConfig
from xpu_llm.memory.planner import useful_plan
from xpu_llm.memory.table import DRAFT_PREFIX

_ALIKE = 0.9  # GPUs of one make differ this much in what they have free


def with_stages(config: RunConfig) -> RunConfig:
    """Layers that share a cache all go to the last stage."""
    config, first = _by_memory(_with_counts(config, ())), config.model.first_shared_cache
    stages, layers = config.limits.parallel.pipeline, len(config.model.layers)
    if first is None or config.limits.parallel.layers_of(stages - 1, layers).start <= first:
        return config
    if first < stages - 1:
        raise InputError(
            f"--pipeline-parallel-size {stages} is too large: "
            f"from layer {first} on, the layers share their KV cache."
        )
    earlier = (len(share(first, stages - 1, stage)) for stage in range(stages - 1))
    return _with_counts(config, (*earlier, layers - first))


def _with_counts(config: RunConfig, counts: tuple[int, ...]) -> RunConfig:
    parallel = replace(config.limits.parallel, stage_layers=counts)
    return replace(config, limits=replace(config.limits, parallel=parallel))


def _by_memory(config: RunConfig) -> RunConfig:
    """Each stage gets layers in proportion to what its tightest GPU has left for them."""
    parallel, layers = config.limits.parallel, len(config.model.layers)
    offers = [config.budget.of_rank(rank, parallel.ranks).device_bytes for rank in range(parallel.ranks)]
    if not 1 < parallel.pipeline <= layers or min(offers) >= _ALIKE * max(offers):
        return config
    even, rooms = useful_plan(config), [float("inf")] * parallel.pipeline
    for shard, table in even.tables.items():
        beside_layers = even.by_shard[shard].peak_bytes - sum(
            buffer.bytes * len(buffer.layers)
            for buffer in table
            if buffer.place is Place.DEVICE and not buffer.name.startswith(DRAFT_PREFIX)
        )
        rooms[shard.stage] = min(rooms[shard.stage], *(offers[rank] - beside_layers for rank in shard.ranks))
    counts = [1] * parallel.pipeline
    for _ in range(layers - parallel.pipeline):
        counts[max(range(parallel.pipeline), key=lambda stage: rooms[stage] / (counts[stage] + 1))] += 1
    return _with_counts(config, tuple(counts))
