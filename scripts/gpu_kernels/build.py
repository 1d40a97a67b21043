"""Builds the kernels that standard input lists for one target: build.py TARGET FOLDER.

It needs only Triton, since Intel's Triton lives in an environment of its own.
"""

import json
import re
import subprocess
import sys
import tempfile
import traceback
import zlib
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from ocloc import ocloc_command
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from xpu_llm.backends.triton.options import Threads, compiler_options

INTEL_GPUS = {
    "acm-g10": {"sub_group_sizes": [8, 16, 32], "has_fp64": False, "has_bfloat16_conversions": False},
} | {
    name: {"sub_group_sizes": [16, 32], "has_fp64": True, "has_bfloat16_conversions": True}
    for name in ("bmg-g21", "bmg-g31", "pvc")
}
SHOWN_CONSTANTS = ("ROWS", "COLUMNS", "PADDED", "TILE_TOKENS")


def compile_kernel(entry: dict[str, Any], target: GPUTarget) -> Any:
    kernel = getattr(import_module(entry["module"]), entry["name"])
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in entry["aligned"]}
    source = ASTSource(kernel, entry["signature"], entry["constants"], hints)
    options = compiler_options(Threads(*entry["threads"]), entry["constants"]["OVERLAPS"])
    compiled = triton.compile(source, target=target, options=options)
    if re.search(r"\bf64\b|xf64", compiled.asm["ttir"]):
        raise RuntimeError("it computes in float64")
    return compiled


def build_for_nvidia(entry: dict[str, Any], target: str, stem: Path) -> tuple[int, str]:
    """The bytes spilled, and the other facts."""
    compiled = compile_kernel(entry, GPUTarget("cuda", int(target.removeprefix("sm_")), 32))
    stem.with_suffix(".cubin").write_bytes(compiled.asm["cubin"])
    ptx, assembler = compiled.asm["ptx"], Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    # Triton keeps the assembler's report to itself.
    report = run(
        [assembler, "-v", "--gpu-name", found(r"\.target (\w+)", ptx), "kernel.ptx"],
        "kernel.ptx",
        ptx.encode(),
    )
    facts = f"{found(r'Used (.*?) registers', report)} registers, {compiled.metadata.shared} bytes shared"
    return int(found(r"(\d+) bytes spill stores", report)), facts + ", matrix unit" * ("mma" in ptx)


def build_for_intel(entry: dict[str, Any], target: str, stem: Path) -> tuple[int, str]:
    gpu = INTEL_GPUS[target] | {"has_subgroup_matrix_multiply_accumulate": True}
    compiled = compile_kernel(entry, GPUTarget("xpu", gpu, Threads(*entry["threads"]).per_warp))
    command: list[Any] = [
        *ocloc_command(),
        "compile",
        "-spirv_input",
        "-file",
        "kernel.spv",
        "-device",
        target,
    ]
    command += ["-options", compiled.metadata.build_flags] if compiled.metadata.build_flags else []
    command += ["-out_dir", stem.parent, "-output", stem.name]
    report = run(command, "kernel.spv", compiled.asm["spv"])
    spilled = re.search(r"spilled around (\d+)", report)
    facts = f"{compiled.metadata.shared} bytes shared" + ", matrix unit" * ("dpas<" in compiled.asm["ttgir"])
    return int(spilled[1]) if spilled else 0, facts


def run(command: list[Any], input_name: str, content: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, input_name).write_bytes(content)
        done = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    if done.returncode:
        raise RuntimeError(done.stdout)
    return done.stdout


def found(pattern: str, text: str) -> str:
    if (match := re.search(pattern, text)) is None:
        raise RuntimeError(f"the compiler's report lacks {pattern!r}:\n{text}")
    return match[1]


def label(entry: dict[str, Any]) -> str:
    floats = (kind[1:] for kind in entry["signature"].values() if kind in ("*fp16", "*bf16"))
    sizes = (
        f"{name.lower()}{entry['constants'][name]}" for name in SHOWN_CONSTANTS if name in entry["constants"]
    )
    digest = f"{zlib.crc32(json.dumps(entry).encode()):08x}"  # for the constants that are not shown
    return "-".join([entry["name"], *entry["formats"], *sizes, next(floats, "fp32"), digest])


def main() -> int:
    target, folder = sys.argv[1], Path(sys.argv[2]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    build = build_for_intel if target in INTEL_GPUS else build_for_nvidia
    if target in INTEL_GPUS:
        # The compiler would build a SYCL helper, which needs oneAPI, only to ask for the GPU's name.
        helper = SimpleNamespace(parse_device_arch=lambda architecture: "")
        compiler = triton.backends.backends["intel"].compiler
        compiler.__init__.__globals__["compile_module_from_src"] = lambda *source: helper
    # ptxas may spill one word by choice, while it has registers to spare, to fit more blocks.
    failures, allowed = 0, 0 if target in INTEL_GPUS else 4
    for entry in json.load(sys.stdin):
        try:
            spilled, facts = build(entry, target, folder / label(entry))
        except Exception as error:
            failures += 1
            print(f"{target} {label(entry)}: FAILED", flush=True)
            traceback.print_exception(error, limit=0)
        else:
            failures += spilled > allowed and entry["name"] != "attend_prompts"
            print(f"{target} {label(entry)}: built, {spilled} spilled, {facts}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
