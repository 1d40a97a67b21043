"""Options for Triton's compiler."""

from functools import cache
from importlib import import_module


def compiler_options(warps: int, threads_per_warp: int | None) -> dict[str, int]:
    return {"num_warps": warps} | ({_intel_name_for_threads(): threads_per_warp} if threads_per_warp else {})


@cache
def _intel_name_for_threads() -> str:
    """Intel's Triton has renamed this option."""
    try:
        options = import_module("triton.backends.intel.compiler").XPUOptions
    except ImportError:  # the interpreter takes any
        return "warp_size"
    return "threads_per_warp" if "threads_per_warp" in options.__dataclass_fields__ else "warp_size"
