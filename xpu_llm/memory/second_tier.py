"""The prefix cache's second tier, in main memory: how many blocks of each cache it holds, and its size."""

from collections import Counter
from functools import cached_property
from math import gcd

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.caches import Cache, PagedCache
from xpu_llm.memory.buffer import Buffer, Kind, Place
from xpu_llm.memory.buffers.caches import cache_buffers
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import ShardShape, shard_shapes

DIGEST_BYTES = 32
ALIGNMENT_BYTES = 64  # of each cache's part
_TILE_SLOTS = 16  # the CPU's caches have whole ones
# Unless it is given a size, it has room for so many full-length requests.
_REQUESTS = 4
_STATES_PER_REQUEST = 8
_WINDOWS_PER_REQUEST = 2  # where its prompt ends, and where its reply does


class SecondTierSizes:
    """All ranks have the same blocks, and each has its own layers' part of them."""

    def __init__(self, model: ModelSpec, precision: Precision, limits: Limits, traits: BackendTraits) -> None:
        self._precision, self._limits, self._traits = precision, limits, traits
        self._caches, self._ranks = model.caches(limits), limits.parallel.ranks
        self._block_bytes = dict.fromkeys(self._caches, 0)  # over all ranks
        for shard in shard_shapes(model, precision, limits.parallel):
            for cache, size in self._own_block_bytes(shard).items():
                self._block_bytes[cache] += size * len(shard.ranks)

    def usual_bytes(self, beside_cache: bool) -> int:
        """With `beside_cache`, those requests find room beside all that the first tier holds."""
        return self._overhead_bytes + sum(
            (self._wanted_blocks(cache) + cache.blocks * beside_cache) * size
            for cache, size in self._block_bytes.items()
        )

    @cached_property
    def blocks(self) -> dict[Cache, int]:
        """The caches have equal shares, but none has more than it wants while another has less.

        A prefix needs every cache, so if one gets nothing, all do.
        """
        wanted = {cache: self._wanted_blocks(cache) * size for cache, size in self._block_bytes.items()}
        room = max(0, self._limits.second_tier_bytes - self._overhead_bytes)
        factor, counts = max(1, room / (sum(wanted.values()) or 1)), dict[Cache, int]()
        for cache in sorted(wanted, key=wanted.__getitem__):
            share = min(int(factor * wanted[cache]), room // (len(wanted) - len(counts)))
            counts[cache] = share // self._block_bytes[cache] // self._unit(cache) * self._unit(cache)
            room -= counts[cache] * self._block_bytes[cache]
        return {cache: counts[cache] * all(counts.values()) for cache in self._caches}

    @property
    def tokens(self) -> int:
        """As many as its largest cache of keys and values holds."""
        paged = (count for cache, count in self.blocks.items() if isinstance(cache, PagedCache))
        return max(paged, default=0) * self._limits.block_size

    @property
    def states(self) -> int:
        return sum(count for cache, count in self.blocks.items() if not isinstance(cache, PagedCache))

    def buffer(self, shard: ShardShape) -> Buffer:
        blocks, sizes = self.blocks, self._own_block_bytes(shard)
        size = sum(count * sizes[cache] for cache, count in blocks.items())
        size += self._overhead_bytes // self._ranks if size else 0
        return Buffer("second tier", Kind.SECOND_TIER, (size,), place=Place.HOST)

    @property
    def _overhead_bytes(self) -> int:
        return self._ranks * ALIGNMENT_BYTES * (1 + 2 * len(self._caches))

    def _own_block_bytes(self, shard: ShardShape) -> Counter[Cache]:
        sizes = Counter(dict.fromkeys(self._caches, DIGEST_BYTES))
        for cache, buffer in cache_buffers(self._precision, shard, self._limits, self._traits):
            is_paged = isinstance(cache, PagedCache)
            unit = buffer.bytes // buffer.shape[2 if is_paged else 0]
            sizes[cache] += unit * len(buffer.layers) * (self._limits.block_size if is_paged else 1)
        return sizes

    def _wanted_blocks(self, cache: Cache) -> int:
        if not isinstance(cache, PagedCache):
            return _REQUESTS * _STATES_PER_REQUEST
        blocks = self._limits.blocks_per_request
        if cache.window:
            blocks = min(blocks, _WINDOWS_PER_REQUEST * (ceil_div(cache.window, self._limits.block_size) + 2))
        return ceil_div(_REQUESTS * blocks, self._unit(cache)) * self._unit(cache)

    def _unit(self, cache: Cache) -> int:
        is_paged = isinstance(cache, PagedCache)
        return _TILE_SLOTS // gcd(_TILE_SLOTS, self._limits.block_size) if is_paged else 1
