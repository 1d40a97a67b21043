"""The caches of a run. Layers that keep the same part of a request's past share one, and its tables."""

from dataclasses import dataclass

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import ceil_div
from xpu_llm.spec.model import Attention, GatedDeltaNet, ModelSpec

# A cache for one full-length request has room for so many windows, so that shorter requests can share it.
_LEAST_WINDOWS = 4


@dataclass(frozen=True)
class PagedCache:
    """Keys and values in blocks: those of every token, or those within a window."""

    blocks: int
    window: int | None = None

    @property
    def name(self) -> str:
        return f"window_{self.window}" if self.window else "full"


@dataclass(frozen=True)
class StateCache:
    """Recurrent states: a block for each running request, and others for snapshots."""

    blocks: int
    snapshots: int
    name = "state"


Cache = PagedCache | StateCache


def scale_elements(kv_dtype: str) -> int:
    """What a cached key or value takes beyond its head's size: integers have a bfloat16 scale."""
    return 2 if kv_dtype == "int8" else 0


def cache_of(mixer: Attention | GatedDeltaNet, limits: Limits) -> Cache:
    if isinstance(mixer, GatedDeltaNet):
        return StateCache(limits.sequences_per_step + limits.state_snapshots, limits.state_snapshots)
    if mixer.window is None or mixer.window >= limits.max_model_len:
        return PagedCache(limits.kv_blocks)
    window = ceil_div(mixer.window, limits.block_size) + 1  # it need not start where a block does
    # Blocks beyond one full-length request's may serve short requests, which fill both kinds of cache alike.
    beyond = max(0, limits.kv_blocks - limits.blocks_per_request)
    held = min(limits.max_num_seqs * window, _LEAST_WINDOWS * window + beyond)
    step = ceil_div(limits.max_num_batched_tokens, limits.block_size)
    return PagedCache(min(limits.kv_blocks, held + step), mixer.window)


def caches(model: ModelSpec, limits: Limits) -> list[Cache]:
    return list(dict.fromkeys(cache_of(mixer, limits) for mixer in model.mixers))


def short_context(model: ModelSpec, limits: Limits) -> int | None:
    """The length beyond which a request has other keys, if it can get that long."""
    return length if (length := model.short_context) and length < limits.max_model_len else None
