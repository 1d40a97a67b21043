"""Builds the OpenCL kernels for Intel GPUs that need not be present, and inspects their assembly."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from launches import MODELS, NARROW_CACHES, STORED_FORMATS
from ocloc import ocloc_command
from opencl_assembly import Assembly, read_assembly
from opencl_launches import launches, offloading_launches, side_launches, step_calls

from xpu_llm.backends.opencl.source import LARGE_BUFFERS, Program
from xpu_llm.backends.opencl.variants import DP4A, DPAS, PLAIN, Variant
from xpu_llm.backends.selfcheck.trials import PROMPTS, SIZES
from xpu_llm.quant.formats import FORMATS

# The fastest variant of each, and the most instructions that the 4-bit decode loop may take per byte.
TARGETS = {
    "acm-g10": (DPAS[8], 0.3),
    "mtl-h": (DP4A[8], 0.3),
    "arl-h": (DPAS[8], 0.3),
    "lnl-m": (DPAS[16], 0.15),
    "bmg-g21": (DPAS[16], 0.15),
    "bmg-g31": (DPAS[16], 0.15),
    "ptl-h": (DPAS[16], 0.15),
}
_MAIN_FORMATS = ("rot4", "sym_int4")
_OTHER_FORMATS = (
    "rot3",
    "rot5",
    "rot6",
    "asym_int5",
    "nf4",
    "fp8_e4m3",
    "bfloat16",
)  # one for each way of decoding
_LOOP_BYTES_PER_LANE = 4 * 16  # product.cl takes four blocks in a turn


def programs(best: Variant, formats: list[str] | None, models: list[str] | None) -> Iterator[Program]:
    """For the formats that are named, every variant. Otherwise what a GPU would choose, and a sample."""
    dense, *others = models or MODELS
    for format in formats or _MAIN_FORMATS:
        yield from (launch.program for launch in offloading_launches(format))
        for name in (dense, *others) if format == (formats or [format])[0] else [dense]:
            calls = step_calls(name, format)
            for variant in dict.fromkeys([best, DP4A[best.lanes], PLAIN] if formats else [best]):
                for size in SIZES if formats or name == dense else (SIZES[0], PROMPTS):
                    yield from (launch.program for launch in launches(calls, variant, size))
                    if formats:
                        yield from (launch.program for launch in launches(calls, variant, size, fuses=False))
    if formats:
        return
    yield from (launch.program for launch in side_launches(best))
    samples = [(format, None, best, "linear") for format in (*_OTHER_FORMATS, *STORED_FORMATS)]
    samples += [("sym_int4", dtype, best, "attention") for dtype in NARROW_CACHES]
    samples += [
        (format, None, variant, "linear") for format in _MAIN_FORMATS for variant in (DP4A[best.lanes], PLAIN)
    ]
    for format, kv_dtype, variant, op in samples:
        call = next(call for call in step_calls(dense, format, kv_dtype) if call.op == op)
        for size in (SIZES[0], PROMPTS):
            yield [*launches([call], variant, size)][-(op == "linear")].program


def name_of(program: Program) -> str:
    defines = dict(program.defines)
    words = [program.kernel, "dpas" if defines.get("DPAS") == "1" else "dp4a" if program.lanes else "plain"]
    keys = "BITS", "FIELD_BITS", "INDEX_BITS", "TOKENS", "HEAD_DIM"
    words += (f"{key.lower()}{defines[key]}" for key in keys if key in defines)
    words += [f"rotated{defines['GROUP']}"] if defines.get("ROTATED") == "1" else []
    words += (key.lower() for key in ("SPLIT", "GATED") if defines.get(key) == "1")
    return "-".join([*words, hashlib.sha256(repr(program).encode()).hexdigest()[:6]])


def build(target: str, source: str, options: str, out: Path) -> Assembly:
    """Writes the binary, the source and the assembly beside each other."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source)
        compiling = ["compile", "-file", "kernel.cl", "-output_no_suffix", "-options", options]
        for words in (compiling, ["disasm", "-file", "kernel.bin", "-dump", "dump"]):
            command = [*ocloc_command(), *words, "-device", target]
            if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
                raise SystemExit(f"{out.name} does not build for {target}:\n{done.stdout}{done.stderr}")
        (listing,) = (path for path in Path(folder, "dump").glob(".text.*.asm") if "Intel_" not in path.name)
        for made, suffix in (("kernel.bin", ".bin"), ("kernel.cl", ".cl"), (listing, ".asm")):
            shutil.copy(Path(folder, made), out.with_suffix(suffix))
        return read_assembly(listing.read_text(), Path(folder, "dump/.ze_info").read_text())


def faults(assembly: Assembly, wants_dpas: bool) -> list[str]:
    found = {
        f"it spills {assembly.spill_bytes} bytes": assembly.spill_bytes > 0,
        "it uses fp64": assembly.uses_fp64,
        "its assembly has no dpas": wants_dpas and not assembly.dpas,
    }
    return [fault for fault, is_there in found.items() if is_there]


def inspect(target: str, folder: Path, program: Program) -> dict[str, object]:
    name, defines, (best, most_per_byte) = name_of(program), dict(program.defines), TARGETS[target]
    options = program.options + f" {LARGE_BUFFERS}" * (best.lanes == 16)  # as their drivers allow from Xe2 on
    assembly = build(target, program.source, options, folder / name)
    found, result = faults(assembly, defines.get("DPAS") == "1"), {"name": name, **asdict(assembly)}
    if program.lanes and [defines.get(key) for key in ("TOKENS", "BITS", "INTEGERS")] == ["1", "4", "1"]:
        per_byte = assembly.loop_instructions / (_LOOP_BYTES_PER_LANE * assembly.lanes)
        result["instructions_per_byte"] = round(per_byte, 3)
        limit = most_per_byte if (defines["DPAS"] == "1") == best.has_dpas else 0.3
        if "PAIRS" not in defines and defines["SUPER_BLOCK"] == "0" and not 0 < per_byte <= limit:
            found.append(f"its loop takes {per_byte:.3f} instructions per byte")
        print(f"{target} {name}: {per_byte:.3f} instructions per weight byte", flush=True)
    for fault in found:
        print(f"FAILED: {target} {name}: {fault}", flush=True)
    return result | {"faults": found}


def main(out: Path, targets: list[str] | None, formats: list[str] | None, models: list[str] | None) -> int:
    for given, known in ((targets, TARGETS), (formats, FORMATS | STORED_FORMATS), (models, MODELS)):
        if unknown := [name for name in given or () if name not in known]:
            raise SystemExit(f"{unknown[0]} is not among {', '.join(known)}.")
    has_failed = False
    for target in targets or TARGETS:
        (folder := out / target).mkdir(parents=True, exist_ok=True)
        wanted = dict.fromkeys(programs(TARGETS[target][0], formats, models))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            results = list(pool.map(partial(inspect, target, folder), wanted))
        (folder / "kernels.json").write_text(json.dumps(results, indent=1))
        failures = sum(bool(result["faults"]) for result in results)
        print(f"{target}: {len(results)} kernels, {failures} with faults", flush=True)
        has_failed |= failures > 0
    return int(has_failed)
