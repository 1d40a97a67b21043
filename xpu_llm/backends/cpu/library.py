"""Finds the kernel library for this processor, and owns its thread pool."""

import ctypes
import os
import weakref
from importlib.metadata import distributions
from pathlib import Path

from xpu_llm.backends.cpu.abi import SIGNATURES
from xpu_llm.base.errors import InputError, UserError

INSTRUCTION_SETS = ("amx", "avx512_vnni", "avx_vnni", "avx2", "neon", "portable")  # the fastest first
INSTRUCTION_SET_VARIABLE = "XPU_LLM_CPU_ISA"


def library_path(instruction_set: str) -> Path | None:
    # Through the distribution: in a checkout the sources lie here and the libraries elsewhere.
    relative = f"xpu_llm/backends/cpu/lib/libkernels_{instruction_set}.so"
    candidates = (Path(str(found.locate_file(relative))) for found in distributions(name="xpu-llm"))
    return next((path for path in candidates if path.exists()), None)


def runnable_instruction_sets() -> list[str]:
    if (portable := library_path("portable")) is None:
        raise UserError("The CPU kernels are not built. Install the package: `pip install .` in its folder.")
    supports = _open(portable).xl_supports
    return [name for name in INSTRUCTION_SETS if supports(name.encode()) and library_path(name)]


def chosen_library() -> Path:
    runnable = runnable_instruction_sets()
    name = os.environ.get(INSTRUCTION_SET_VARIABLE, "").lower() or runnable[0]
    if name not in runnable or (path := library_path(name)) is None:
        raise InputError(
            f"{INSTRUCTION_SET_VARIABLE}={name} cannot run here. These can: {', '.join(runnable)}."
        )
    return path


class Kernels:
    """A loaded library with a pool of its own. ctypes releases the GIL around each call."""

    def __init__(self, path: Path, threads: int, progress: ctypes.c_int64, team: int | None = None) -> None:
        """`team` is the address of GOMP_parallel, to work on OpenMP's threads."""
        self.instruction_set = path.stem.removeprefix("libkernels_")
        self.threads = threads
        self.library = _open(path)
        self._progress = progress  # the pool writes to it
        self.pool = self.library.xl_pool_create(threads, ctypes.byref(progress), team)
        if not self.pool:
            raise InputError(f"The system refused to start {threads} threads. Lower --threads.")
        weakref.finalize(self, self.library.xl_pool_destroy, self.pool)


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
