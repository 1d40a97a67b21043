"""Shares a model's layers out over a pipeline's stages, by the memory of their cards."""

from dataclasses import replace

from xpu_llm.memory.plan import Wish
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.memory.table import DRAFT_PREFIX

_ALIKE = 0.9  # cards of one make differ this much in what they have free


def with_stages(wish: Wish) -> Wish:
    """Each stage gets layers in proportion to what its tightest card has left for them."""
    split, layers = wish.limits.split, len(wish.model.layers)
    offers = [wish.budget.of_rank(rank, split.ranks).device_bytes for rank in range(split.ranks)]
    if not 1 < split.pipeline <= layers or min(offers) >= _ALIKE * max(offers):
        return wish
    even, rooms = smallest_plan(wish), [float("inf")] * split.pipeline
    for shard, table in even.tables.items():
        beside_layers = even.by_shard[shard].peak_bytes - sum(
            buffer.bytes * len(buffer.layers) for buffer in table if not buffer.name.startswith(DRAFT_PREFIX)
        )
        rooms[shard.stage] = min(rooms[shard.stage], *(offers[rank] - beside_layers for rank in shard.ranks))
    counts = [1] * split.pipeline
    for _ in range(layers - split.pipeline):
        counts[max(range(split.pipeline), key=lambda stage: rooms[stage] / (counts[stage] + 1))] += 1
    return replace(wish, limits=replace(wish.limits, split=replace(split, stage_layers=tuple(counts))))
