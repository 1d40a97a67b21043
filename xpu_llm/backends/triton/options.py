"""Options for Triton's compiler."""

from functools import cache
from importlib import import_module
from typing import NamedTuple


class Threads(NamedTuple):
    """Of one program. None leaves a figure to the compiler."""

    warps: int
    per_warp: int | None = None
    stages: int | None = None  # a loop loads so many turns ahead, less one
    registers: int | None = None  # for each thread; told that, NVIDIA's assembler uses them to load early


def compiler_options(threads: Threads, overlaps: bool) -> dict[str, int]:
    options = {"num_warps": threads.warps, "num_stages": threads.stages, "launch_pdl": overlaps}
    options["maxnreg"] = threads.registers
    if threads.per_warp:
        options[_intel_name_for_threads()] = threads.per_warp
    return {name: value for name, value in options.items() if value}


@cache
def _intel_name_for_threads() -> str:
    """Intel's Triton has renamed this option."""
    try:
        options = import_module("triton.backends.intel.compiler").XPUOptions
    except ImportError:  # the interpreter takes any
        return "warp_size"
    return "threads_per_warp" if "threads_per_warp" in options.__dataclass_fields__ else "warp_size"
