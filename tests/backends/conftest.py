"""Every registered backend, and every instruction set of the CPU's: natively, or else emulated."""

import functools
import hashlib
import os
import subprocess
from ctypes import c_int64
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch

from tests.support import REPOSITORY, slow
from tests.support.arm import ArmBackend
from tests.support.candidates import PRESENT_GPU, CandidateBackend, candidate_names
from tests.support.opencl import VARIANTS, VariantBackend
from tests.support.ops import THREADS
from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.cpu.library import INSTRUCTION_SETS, library_path, runnable_instruction_sets
from xpu_llm.backends.interface import create_backend
from xpu_llm.spec.backends import backend_traits

SOURCES = REPOSITORY / "xpu_llm/backends/cpu/csrc"
EMULATION = Path(__file__).parent / "emulation"
RUNNABLE = runnable_instruction_sets()

WITHIN_ANOTHER = {"avx512_vnni"} if "amx" in RUNNABLE else set()

CPU_VARIANTS = [
    *(pytest.param(name, marks=[pytest.mark.slow] if name in WITHIN_ANOTHER else []) for name in RUNNABLE),
    *(
        pytest.param(f"emulated_{name}", marks=[pytest.mark.slow] if name in RUNNABLE else [])
        for name in INSTRUCTION_SETS
        if name not in ("portable", "neon", "amx")  # SIMDe has no AMX
    ),
    *([] if "neon" in RUNNABLE else [pytest.param("neon_in_qemu", marks=pytest.mark.slow)]),
]
REGISTERED = entry_points(group="xpu_llm.backends").names
OTHERS = sorted(name for name in REGISTERED - {"cpu"} if not backend_traits(name).on_gpu)
# A GPU's candidates: on the GPU if there is one, and those that can on the CPU too.
CANDIDATES = [
    f"{name}_on_{place}" for place in ("cpu", PRESENT_GPU) if place for name in candidate_names(place)
]
OPENCL_VARIANTS = slow(*(f"opencl_{name}" for name in VARIANTS))
if PRESENT_GPU:
    OTHERS.remove("triton")  # a process cannot both interpret and compile


def emulated_library(instruction_set):
    compiler = os.environ.get("CXX", "c++")
    probe = subprocess.run(
        [compiler, "-xc++", "-M", "-"], input=b"#include <simde/simde-common.h>", capture_output=True
    )
    if probe.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SIMDe: apt install libsimde-dev")
    content = b"".join(path.read_bytes() for path in sorted([*SOURCES.rglob("*.*"), *EMULATION.iterdir()]))
    folder = REPOSITORY / "build/emulated" / hashlib.sha256(content).hexdigest()[:16]
    library = folder / f"libkernels_{instruction_set}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        flags = [
            "-std=c++17",
            "-O0",
            "-ffp-contract=off",
            "-shared",
            "-fPIC",
            "-pthread",
            "-fvisibility=hidden",
            "-w",
        ]
        flags += ["-Wno-psabi", f"-I{EMULATION}", f"-DXL_ISA_{instruction_set.upper()}"]
        subprocess.run([compiler, *flags, *SOURCES.glob("*.cpp"), "-o", folder / "partial"], check=True)
        (folder / "partial").rename(library)
    return library


@functools.cache
def backend_named(name):
    if name in OTHERS:
        return create_backend(backend_traits(name), THREADS, c_int64())
    if name in CANDIDATES:
        return CandidateBackend(*name.split("_on_"))
    if name.startswith("opencl_"):
        return VariantBackend(name.removeprefix("opencl_"))
    if name == "neon_in_qemu":
        return ArmBackend(THREADS)
    if name in RUNNABLE:
        return CpuBackend(THREADS, c_int64(), library_path(name))
    return CpuBackend(THREADS, c_int64(), emulated_library(name.removeprefix("emulated_")))


@pytest.fixture(params=[*OTHERS, *CANDIDATES, *OPENCL_VARIANTS, *CPU_VARIANTS])
def backend(request):
    torch.manual_seed(0)
    return backend_named(request.param)


@pytest.fixture(params=CPU_VARIANTS)
def cpu(request):
    torch.manual_seed(0)
    return backend_named(request.param)


@pytest.fixture(params=[*OPENCL_VARIANTS, *CPU_VARIANTS])
def repeatable(request):
    """Those whose sums have one order."""
    torch.manual_seed(0)
    return backend_named(request.param)


@pytest.fixture(params=[*(name for name in OTHERS if name == "triton"), *CANDIDATES, *OPENCL_VARIANTS])
def narrow(request):
    """Those that take activations in 16 bits."""
    torch.manual_seed(0)
    return backend_named(request.param)
