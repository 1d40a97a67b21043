"""Builds every kernel of a model of each kind, for GPUs that need not be present.

The binaries go to OUT/TARGET. It fails if a kernel does not build or uses float64, or if one that
decoding needs spills registers.
"""

import argparse
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

from xpu_llm.backends.triton import tiles
from xpu_llm.quant.formats import FORMATS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGETS = {
    "sm_80": tiles.NVIDIA,
    "sm_90": tiles.HOPPER,
    "acm-g10": tiles.INTEL_A_SERIES,
    "bmg-g21": tiles.INTEL_XE,
    "bmg-g31": tiles.INTEL_XE,
    "pvc": tiles.INTEL_XE,
}
DEFAULT_FORMATS = (
    *("rot4", "rot3", "rot6", "sym_int4", "asym_int5", "sym_int8", "nf4", "fp6", "bfloat16"),
    *("Q4_K", "IQ2_XS", "IQ3_S"),
)
INTEL_TRITON = "triton-xpu==3.3.0b1"  # the newest on PyPI


def intel_python() -> Path:
    """Intel's Triton and NVIDIA's are both the package `triton`, so it gets an environment of its own."""
    folder = ROOT / "build" / INTEL_TRITON.replace("==", "-")
    if not (folder / "installed").exists():
        venv.create(folder, clear=True, with_pip=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", INTEL_TRITON, "setuptools"], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def main() -> int:
    parser = argparse.ArgumentParser("scripts/compile-gpu-kernels", description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backend", choices=("triton", "opencl"), default="triton")
    parser.add_argument("--target", action="append", help=f"default: all; for Triton {', '.join(TARGETS)}")
    parser.add_argument(
        "--format",
        action="append",
        help=f"default for Triton: {', '.join(DEFAULT_FORMATS)}; and the 8-bit caches",
    )
    parser.add_argument("--model", action="append", help="default: all")
    options = parser.parse_args()
    if options.backend == "opencl":
        import opencl

        sys.exit(opencl.main(options.out, options.target, options.format, options.model))

    os.environ.pop("TRITON_INTERPRET", None)
    from launches import (  # Triton reads that variable when it is imported
        MODELS,
        NARROW_CACHES,
        STORED_FORMATS,
        needed_kernels,
        side_kernels,
    )

    for flag, known in (("target", TARGETS), ("format", FORMATS | STORED_FORMATS), ("model", MODELS)):
        for name in getattr(options, flag) or ():
            if name not in known:
                parser.error(f"--{flag} must be one of {', '.join(known)}, not {name!r}")

    failed = False
    for target in options.target or TARGETS:
        first, *others = options.model or MODELS
        formats = options.format or DEFAULT_FORMATS
        # A format's code is the same in every product, so one model takes them all.
        runs = [*((first, format) for format in formats), *((name, formats[0]) for name in others)]
        if not options.format:
            runs += [(first, formats[0], dtype) for dtype in NARROW_CACHES]
        kernels = {json.dumps(k): k for run in runs for k in needed_kernels(TARGETS[target], *run)}
        if not options.model:
            kernels |= {json.dumps(kernel): kernel for kernel in side_kernels(TARGETS[target])}
        python = sys.executable if target.startswith("sm_") else intel_python()
        done = subprocess.run(
            [python, HERE / "build.py", target, options.out / target],
            input=json.dumps(list(kernels.values())).encode(),
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )
        failed |= done.returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
