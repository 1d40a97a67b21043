"""A run with every size fixed, and what it takes of each memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from xpu_llm.memory import reserves
from xpu_llm.memory.buffer import Buffer, Place
from xpu_llm.memory.table import buffers, kv_bytes_per_token
from xpu_llm.memory.usage import Usage, usage
from xpu_llm.spec.backends import DRIVER_RESERVE, BackendTraits
from xpu_llm.spec.devices import Card
from xpu_llm.spec.formats import Precision, RequestedPrecision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.run import Limits, RequestedLimits
from xpu_llm.spec.shards import Shard, shards

DEFAULT_UTILIZATION = 0.9
_SHARE_OF_HOST = 0.9


@dataclass(frozen=True)
class Budget:
    """Without a card the run is on the CPU. For a card that is not present, the host is unknown."""

    available_bytes: int | None
    limit_bytes: int | None = None
    card: Card | None = None
    utilization: float = DEFAULT_UTILIZATION

    @property
    def is_one_memory(self) -> bool:
        return self.card is None or self.card.integrated

    @property
    def host_bytes(self) -> int | None:
        offered = None if self.available_bytes is None else int(self.available_bytes * _SHARE_OF_HOST)
        return min((size for size in (offered, self.limit_bytes) if size is not None), default=None)

    @property
    def device_bytes(self) -> int:
        bounds = [self.host_bytes] if self.is_one_memory else []
        if self.card is not None:
            bounds += [int(self.card.memory_bytes * self.utilization), self.card.free_bytes]
        return min(size for size in bounds if size is not None)


@dataclass(frozen=True)
class Wish:
    """A run as the user described it."""

    model: ModelSpec
    precision: RequestedPrecision
    limits: RequestedLimits
    traits: BackendTraits
    budget: Budget


@dataclass(frozen=True)
class Plan:
    wish: Wish
    precision: Precision
    limits: Limits

    @cached_property
    def tables(self) -> dict[Shard, list[Buffer]]:
        model = self.wish.model
        return {
            shard: buffers(model, self.precision, shard, self.limits, self.wish.traits)
            for shard in shards(model, self.precision, self.limits.split)
        }

    @cached_property
    def by_shard(self) -> dict[Shard, Usage]:
        """One rank's device memory, for each shape of rank."""
        return {
            shard: usage(((buffer, 1) for buffer in table if buffer.place is Place.DEVICE), self.wish.traits)
            for shard, table in self.tables.items()
        }

    @cached_property
    def host(self) -> Usage:
        """All processes together. On the CPU or an integrated GPU that is everything."""
        return usage(self._on_host(), self.wish.traits)

    @property
    def fullest_shard(self) -> Shard:
        return max(self.by_shard, key=lambda shard: self.by_shard[shard].peak_bytes)

    @property
    def device(self) -> Usage:
        """The fullest card, or where there is only one memory, that."""
        return self.host if self.wish.budget.is_one_memory else self.by_shard[self.fullest_shard]

    @property
    def allocator_bytes(self) -> int:
        """What torch's allocator may hold on the fullest card."""
        rank = self.by_shard[self.fullest_shard]
        return rank.peak_bytes - rank.reserves.get(DRIVER_RESERVE, 0)

    @property
    def kv_bytes_per_token(self) -> int:
        return kv_bytes_per_token(self.precision, self.fullest_shard)

    @property
    def full_length_requests(self) -> int:
        return min(self.limits.max_num_seqs, self.limits.kv_blocks // self.limits.blocks_per_request)

    @property
    def holds_its_users(self) -> bool:
        return self.full_length_requests >= (self.wish.limits.users or 1)

    @property
    def fits_device(self) -> bool:
        return self.device.peak_bytes <= self.wish.budget.device_bytes

    @property
    def fits_host(self) -> bool:
        return (budget := self.wish.budget.host_bytes) is None or self.host.peak_bytes <= budget

    @property
    def allocation_cap(self) -> int | None:
        return None if (card := self.wish.budget.card) is None else card.max_allocation_bytes

    @property
    def largest_indivisible_bytes(self) -> int:
        return max(rank.largest_indivisible_bytes for rank in self.by_shard.values())

    @property
    def fits(self) -> bool:
        within_cap = self.allocation_cap is None or self.largest_indivisible_bytes <= self.allocation_cap
        return self.holds_its_users and self.fits_device and self.fits_host and within_cap

    def with_limits(self, **changes: int) -> "Plan":
        return replace(self, limits=replace(self.limits, **changes))  # type: ignore[arg-type]

    def _on_host(self) -> Iterator[tuple[Buffer, int]]:
        for buffer in reserves.of_server(self.wish.model, self.limits):
            yield buffer, 1
        for shard, table in self.tables.items():
            for buffer in table:
                if buffer.place is Place.HOST or self.wish.budget.is_one_memory:
                    yield buffer, len(shard.ranks)
                if buffer.flow is not None and self.wish.traits.on_gpu:
                    yield replace(buffer, place=Place.HOST), len(shard.ranks)
