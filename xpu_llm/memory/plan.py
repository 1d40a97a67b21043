"""A run with every size fixed, and what it takes of each memory."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from xpu_llm.base.run import ImageLimits, Limits, RequestedLimits
from xpu_llm.layers.caches import Cache
from xpu_llm.layers.layer import Layer
from xpu_llm.memory import plain_tokenizer, reserves
from xpu_llm.memory.budget import Budget
from xpu_llm.memory.buffer import Buffer, Kind, Place
from xpu_llm.memory.images import image_reserves
from xpu_llm.memory.pooling import pooling_reserves
from xpu_llm.memory.second_tier import SecondTierSizes
from xpu_llm.memory.table import buffers, draft_buffers, kv_bytes_per_token
from xpu_llm.memory.usage import Usage, usage
from xpu_llm.quant.formats import Precision, RequestedPrecision
from xpu_llm.spec.adapters import AdapterSpec
from xpu_llm.spec.backends import DRIVER_RESERVE, BackendTraits
from xpu_llm.spec.images import ImageProcessing
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.pooling import PoolingSpec
from xpu_llm.spec.shards import ShardShape, shard_shapes
from xpu_llm.spec.speculation import DraftSpec
from xpu_llm.spec.vision import VisionSpec


class OptionalVision(NamedTuple):
    spec: VisionSpec
    processing: ImageProcessing
    choices: tuple[ImageLimits, ...]  # the most first
    is_asked: bool  # then it goes before whatever the flags leave open


@dataclass(frozen=True)
class RunConfig:
    """A run as the user described it."""

    model: ModelSpec
    precision: RequestedPrecision
    limits: RequestedLimits
    traits: BackendTraits
    budget: Budget
    draft: DraftSpec | None = None
    plain_tokenizer_bytes: int = 0  # of its files, if transformers loads it alone
    # What speculation takes only if there is room: states to take drafts back, and an MTP head.
    may_draft: bool = False
    optional_mtp: tuple[Layer, ...] = ()
    pooling: PoolingSpec | None = None
    optional_vision: OptionalVision | None = None
    images: ImageProcessing | None = None  # if the run takes them
    why_no_images: str | None = None  # unless the model simply has no tower

    @property
    def adapters(self) -> tuple[AdapterSpec, ...]:
        return self.model.adapters

    @property
    def plain(self) -> "RunConfig":
        """Without what is optional."""
        plain = self.with_images(None) if self.optional_vision else self
        if not self.may_draft:
            return plain
        return replace(plain, model=plain.model.without_mtp, limits=replace(plain.limits, takes_drafts=False))

    def with_images(self, images: ImageLimits | None) -> "RunConfig":
        assert self.optional_vision is not None
        spec, processing = self.optional_vision[:2] if images else (None, None)
        model, limits = replace(self.model, vision=spec), replace(self.limits, images=images)
        return replace(self, model=model, limits=limits, images=processing, why_no_images=None)

    def resolved_precision(self) -> Precision:
        asked = self.precision
        usual = asked.resolve(self.model.dtype, self.model.stored)
        takes_int16 = (
            self.traits.has_int16_cache and usual.has_rotated and not (asked.kv_dtype or asked.dtype)
        )
        return replace(usual, kv_dtype="int16") if takes_int16 else usual


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    precision: Precision
    limits: Limits

    @cached_property
    def tables(self) -> dict[ShardShape, list[Buffer]]:
        model, traits = self.config.model, self.config.traits
        tables = {
            shard: buffers(model, self.precision, shard, self.limits, traits)
            for shard in shard_shapes(model, self.precision, self.limits.parallel)
        }
        if self.config.draft is None:
            return tables
        table = tables.pop(first := next(iter(tables)))
        drafting = {
            replace(first, ranks=(0,)): [*table, *draft_buffers(self.config.draft, self.limits, traits)]
        }
        return drafting | ({replace(first, ranks=first.ranks[1:]): table} if first.ranks[1:] else {}) | tables

    @cached_property
    def by_shard(self) -> dict[ShardShape, Usage]:
        """One rank's device memory, for each shape of rank."""
        return {
            shard: usage(
                ((buffer, 1) for buffer in table if buffer.place is Place.DEVICE), self.config.traits
            )
            for shard, table in self.tables.items()
        }

    def of_rank(self, rank: int) -> Usage:
        return next(usage for shard, usage in self.by_shard.items() if rank in shard.ranks)

    @property
    def host(self) -> Usage:
        """All processes of the fullest machine. On the CPU or an integrated GPU that is everything."""
        return self._fullest_machine[0]

    @property
    def fullest_shard(self) -> ShardShape:
        return self._fullest_gpu[0]

    @cached_property
    def budget(self) -> Budget:
        """Of the machine and the GPU that have the least to spare."""
        return replace(self._fullest_gpu[1], available_bytes=self._fullest_machine[1].available_bytes)

    @property
    def device(self) -> Usage:
        """The fullest GPU, or where there is only one memory, that."""
        return self.host if self.config.budget.is_one_memory else self.by_shard[self.fullest_shard]

    def allocator_bytes(self, rank: int) -> int:
        """What its engine may allocate on its GPU."""
        return self.of_rank(rank).peak_bytes - self.of_rank(rank).reserves.get(DRIVER_RESERVE, 0)

    @property
    def kv_bytes_per_token(self) -> int:
        return kv_bytes_per_token(self.precision, self.fullest_shard)

    @property
    def offloaded_bytes(self) -> int:
        """Of weights, over all ranks."""
        return sum(
            buffer.bytes * len(buffer.layers) * len(shard.ranks)
            for shard, table in self.tables.items()
            for buffer in table
            if buffer.kind is Kind.WEIGHTS and buffer.place is Place.HOST
        )

    @cached_property
    def second_tier(self) -> SecondTierSizes:
        return SecondTierSizes(self.config.model, self.precision, self.limits, self.config.traits)

    @property
    def second_tier_blocks(self) -> dict[Cache, int]:
        return self.second_tier.blocks if self.limits.second_tier_bytes else {}

    @property
    def second_tier_bytes(self) -> int:
        """Over all ranks."""
        if not self.limits.second_tier_bytes:
            return 0
        return sum(self.second_tier.buffer(shard).bytes * len(shard.ranks) for shard in self.tables)

    @property
    def full_length_requests(self) -> int:
        return min(self.limits.max_num_seqs, self.limits.kv_blocks // self.limits.blocks_per_request)

    @property
    def holds_its_users(self) -> bool:
        return self.full_length_requests >= (self.config.limits.users or 1)

    @property
    def fits_device(self) -> bool:
        return self.device.peak_bytes <= self.budget.device_bytes

    @property
    def fits_host(self) -> bool:
        return (budget := self.budget.host_bytes) is None or self.host.peak_bytes <= budget

    @property
    def allocation_cap(self) -> int | None:
        return self.config.budget.allocation_cap

    @property
    def largest_indivisible_bytes(self) -> int:
        return max(rank.largest_indivisible_bytes for rank in self.by_shard.values())

    @property
    def needs_cutting(self) -> bool:
        """Whether one layer's cache on any rank is above the cap."""
        cap = self.allocation_cap
        return cap is not None and any(rank.largest_allocation_bytes > cap for rank in self.by_shard.values())

    @property
    def fits(self) -> bool:
        within_cap = self.allocation_cap is None or self.largest_indivisible_bytes <= self.allocation_cap
        return self.holds_its_users and self.fits_device and self.fits_host and within_cap

    def with_limits(self, **changes: int) -> "Plan":
        return replace(self, limits=replace(self.limits, **changes))  # type: ignore[arg-type]

    @cached_property
    def _fullest_gpu(self) -> tuple[ShardShape, Budget]:
        budget, ranks = self.config.budget, self.limits.parallel.ranks
        pairs = ((shard, budget.of_rank(rank, ranks)) for shard in self.by_shard for rank in shard.ranks)
        return max(pairs, key=lambda pair: self.by_shard[pair[0]].peak_bytes - pair[1].device_bytes)

    @cached_property
    def _fullest_machine(self) -> tuple[Usage, Budget]:
        budget, ranks, traits = self.config.budget, range(self.limits.parallel.ranks), self.config.traits
        if budget.available_bytes is None and self.limits.parallel.offload:
            budget = replace(budget, available_bytes=budget.local_bytes)
        if len(budget.resources) != len(ranks):
            return usage(self._on_host(ranks, has_server=True), traits), budget
        pairs = []
        for resource in {resource.machine: resource for resource in budget.resources}.values():
            there = [rank for rank in ranks if budget.resources[rank].machine == resource.machine]
            offer = replace(budget, available_bytes=resource.available_bytes)
            pairs.append((usage(self._on_host(there, resource.has_server), traits), offer))
        if not any(resource.has_server for resource in budget.resources):
            pairs.append((usage(self._on_host((), has_server=True), traits), budget))
        return max(pairs, key=lambda pair: pair[0].peak_bytes - (pair[1].host_bytes or 0))

    @property
    def server_buffers(self) -> list[Buffer]:
        tokenizer = plain_tokenizer.buffers(self.config.plain_tokenizer_bytes)
        blocks = sum(self.second_tier_blocks.values())
        table = [*reserves.of_server(self.config.model, self.limits, blocks), *tokenizer]
        if pooling := self.config.pooling:
            table += pooling_reserves(pooling, self.config.model.hidden_size, self.limits)
        return table + (image_reserves(self.limits) if self.limits.images else [])

    def ranks_with(self, others: Iterable[Buffer]) -> Usage:
        """Main memory without the server process."""
        ranks = self._on_host(range(self.limits.parallel.ranks), has_server=False)
        return usage([*ranks, *((buffer, 1) for buffer in others)], self.config.traits)

    def _on_host(self, ranks: Collection[int], has_server: bool) -> Iterator[tuple[Buffer, int]]:
        budget = self.config.budget
        is_in_main_memory = budget.gpu is not None and budget.gpu.kind == "cpu"
        for buffer in self.server_buffers if has_server else ():
            yield buffer, 1
        if budget.uses_ray:
            yield reserves.of_ray(len(ranks), has_server, owns_cluster=not budget.resources), 1
        for shard, table in self.tables.items():
            count = sum(rank in ranks for rank in shard.ranks)
            for buffer in table:
                if buffer.place is Place.HOST or budget.is_one_memory or is_in_main_memory:
                    yield buffer, count
                if buffer.flow is not None and self.config.traits.on_gpu:
                    yield replace(buffer, place=Place.HOST), count
