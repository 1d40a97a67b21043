"""Sums a table for one memory, at the moment when it is fullest."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from xpu_llm.base.sizes import round_up
from xpu_llm.memory.buffer import Buffer, Flow, Kind, Lifetime, Place
from xpu_llm.spec.backends import BackendTraits

# Planned as if cut by blocks where a GPU caps one allocation. An op needs the others whole.
_DIVISIBLE = (Kind.KV_CACHE, Kind.STATE)


@dataclass(frozen=True)
class Usage:
    by_kind: dict[Kind, int]  # adds up to the peak
    reserves: dict[str, int]  # adds up to its kind
    loading_bytes: int
    largest_allocation_bytes: int  # before any is cut
    largest_indivisible_bytes: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.by_kind.values())


def usage(entries: Iterable[tuple[Buffer, int]], traits: BackendTraits) -> Usage:
    """Each entry comes with the number of ranks that hold it in this memory."""
    by_kind = dict.fromkeys(Kind, 0)
    reserves: dict[Lifetime, Counter[str]] = {lifetime: Counter() for lifetime in Lifetime}
    rounding = largest = indivisible = 0
    pooled: Counter[Flow | None] = Counter()  # on a GPU, the inputs and the outputs have an allocation each
    for buffer, ranks in entries:
        size, count = buffer.bytes, ranks * (len(buffer.layers) or 1)
        if buffer.kind is Kind.RESERVE or buffer.lifetime is not Lifetime.RUN:
            reserves[buffer.lifetime][buffer.name] += size * count
            continue
        by_kind[buffer.kind] += size * count
        if buffer.place is Place.HOST:
            continue
        flow = buffer.flow if traits.on_gpu else None
        if flow is None and traits.own_allocation_bytes is not None and size >= traits.own_allocation_bytes:
            allocated = round_up(size, traits.page_bytes)
            largest = max(largest, allocated)
            indivisible = indivisible if buffer.kind in _DIVISIBLE else max(indivisible, allocated)
        else:
            allocated = round_up(size, traits.alignment_bytes)
            pooled[flow] += allocated * count
        rounding += (allocated - size) * count
    pools = [round_up(size, traits.page_bytes) for size in pooled.values()]
    pool = max(pools, default=0)
    always = reserves[Lifetime.RUN] + Counter({"allocator rounding": rounding + sum(pools) - pooled.total()})
    loading_bytes = sum(by_kind.values()) + always.total() + reserves[Lifetime.LOAD].total()
    at_peak = always + max(reserves[Lifetime.SERVE], reserves[Lifetime.LOAD], key=Counter.total)
    by_kind[Kind.RESERVE] = at_peak.total()
    return Usage(
        by_kind,
        dict(at_peak),
        loading_bytes,
        max(largest, min(pool, traits.most_shared_bytes or pool)),
        indivisible,
    )
