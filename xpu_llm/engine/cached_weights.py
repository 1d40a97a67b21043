"""Decides what a rank's load takes from the weights cache, and what tells its files apart."""

from collections.abc import Sequence
from importlib.metadata import version

from xpu_llm.base.sizes import LOAD_SLICE_ELEMENTS, ROTATED_SLICE_ELEMENTS
from xpu_llm.base.weights_cache import WeightsCache
from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.models.cached_strips import CachedStrips
from xpu_llm.models.loader import Part

# Of the cached files' content: raise it with any change to a codec, a reader, the statistics or the rounding.
_VERSION = 2


def weights_cache(config: WorkerConfig) -> WeightsCache:
    code = _VERSION, version("xpu-llm"), LOAD_SLICE_ELEMENTS, ROTATED_SLICE_ELEMENTS
    files = {path: config.stamps.get(path) for path in (config.config_path, *(config.weight_paths or ()))}
    is_known = config.weight_paths and all(files.values())
    return WeightsCache(config.weights_cache_bytes if is_known else 0, config.config_path, (code, files))


def cached_strips(
    config: WorkerConfig, cache: WeightsCache, parts: Sequence[Part], rounds: bool
) -> CachedStrips | None:
    """`rounds`: the rotated matrices are made from floats. None if there is nothing to keep."""
    kept = [
        part
        for part in parts
        if (rounds if part.weight.is_rotated else config.caches_all_formats and part.is_converted)
    ]
    if not kept:
        return None
    mtp, parallel = config.mtp, config.limits.parallel
    settings = config.overrides, config.sample_tokens, mtp, parallel.tensor, config.rank
    head_files = (mtp.config_path, *(mtp.weight_paths or ())) if mtp else ()
    return CachedStrips(
        cache, kept, settings, [config.stamps.get(path) for path in head_files], parallel.ranks
    )
