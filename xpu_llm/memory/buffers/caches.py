"""The table's buffers for keys, values and recurrent states."""

from collections.abc import Iterator

from xpu_llm.base.run import Limits
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.caches import Cache, PagedCache
from xpu_llm.memory.buffer import Buffer, Kind, Place
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.shards import ShardShape


def cache_buffers(
    precision: Precision, shard: ShardShape, limits: Limits, traits: BackendTraits
) -> Iterator[tuple[Cache, Buffer]]:
    first = min(min(indices) for indices in shard.layers.values())
    for layer, indices in shard.layers.items():
        if isinstance(mixer := layer.mixer, Attention) and mixer.keeps_no_past:
            indices = (first,) * (first in indices)
        if not indices or (cache := mixer.cache(limits)) is None:
            continue
        kind = Kind.KV_CACHE if isinstance(cache, PagedCache) else Kind.STATE
        own, place = (traits.host, Place.HOST) if layer.is_on_cpu and traits.host else (traits, Place.DEVICE)
        held = mixer.cache_buffers(limits, precision.kv_dtype, own.activation_dtype(precision), own)
        for name, (shape, dtype) in zip(mixer.cache_names, held, strict=True):
            yield cache, Buffer(name, kind, shape, dtype, place=place, layers=indices)
