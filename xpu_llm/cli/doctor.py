"""xpu-llm doctor: what this machine has, what it lacks, and whether the kernels are right on it."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from xpu_llm.base.errors import InputError, RefusedError, UserError
from xpu_llm.base.sizes import format_bytes
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.gguf.file import is_gguf
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.cli.parser import Parser
from xpu_llm.ipc.messages import Examined
from xpu_llm.launch.device import runtimes_for
from xpu_llm.launch.placement import Placement
from xpu_llm.launch.run_config import read_run_config
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.launch.worker_configs import first_configs
from xpu_llm.memory.planner import plan
from xpu_llm.platforms.hardware import obstacles, pci_gpus, small_bars
from xpu_llm.platforms.host import available_memory_bytes, usable_cores
from xpu_llm.platforms.present_gpus import VISIBILITY_VARIABLES, visible_gpus
from xpu_llm.platforms.torch_build import (
    installed_versions,
    ipex_is_usable,
    nvidia_driver_version,
    torch_build,
)
from xpu_llm.reports import report
from xpu_llm.spec.devices import GPU_KINDS, Gpu
from xpu_llm.supervisor.environment import engine_environment

# One layer in the shapes of Llama 3's 8B, with Llama 2's vocabulary, so that any GPU holds it.
_CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "float16",
}
_RUN = EngineArgs(max_num_seqs=16, max_num_batched_tokens=512, load_format="dummy")
_EXAMINATION_SECONDS = 1800
_WIDEST_NAME = 64  # those of fused calls are longer


def run(words: Sequence[str]) -> int:
    parser = Parser(
        prog="xpu-llm doctor", description="Checks this machine. Paste the output into a bug report."
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--device", choices=("auto", "cpu", *GPU_KINDS), type=str.lower, default="auto")
    parser.add_argument(
        "--backend", choices=("opencl", "triton"), type=str.lower, help="instead of the device's own"
    )
    parser.add_argument(
        "--config", type=Path, help="check in the shapes of this config.json or GGUF file, on random weights"
    )
    options = parser.parse(words)

    result = _survey(options.backend)
    if not options.json:
        _print_survey(result)
    try:
        examined, gpu = _examine(options)
        result["self_check"] = {
            "backend": examined.description,
            "kernels": list(map(asdict, examined.findings)),
            "read_bytes_per_second": _read_speed(examined),
            "rated_bytes_per_second": gpu and gpu.bytes_per_second,
        }
        result["ok"] = all(finding.fault is None for finding in examined.findings)
    except UserError as error:
        if isinstance(error, InputError):
            raise
        result |= {"self_check": {"error": str(error)}, "ok": False}
    result["verdict"] = _verdict(result)
    if options.json:
        print(json.dumps(result, indent=1))
    else:
        _print_self_check(result["self_check"])
        print(f"Verdict: {result['verdict']}")
    return 0 if result["ok"] else UserError.exit_status


def _verdict(result: dict[str, Any]) -> str:
    check, advice = result["self_check"], "Please report this output as a bug."
    if "error" in check:
        return "not ready. The self-check could not run, for the reason above."
    if wrong := sorted({kernel["candidate"] for kernel in check["kernels"] if kernel["fault"]}):
        if any(kernel["fault"] and kernel["chosen"] for kernel in check["kernels"]):
            return f"not ready. Kernels that would be used are wrong ({', '.join(wrong)}). {advice}"
        return f"usable, but slower. Wrong kernels ({', '.join(wrong)}) are replaced by others. {advice}"
    ready = f"ready to serve on {check['backend']}. Every kernel is correct."
    return f"{ready} But mend what is listed under Problems." if result["problems"] else ready


def _survey(backend: str | None) -> dict[str, Any]:
    cpu = {
        "name": platform.machine(),
        "kind": "cpu",
        "cores": usable_cores(),
        "free_bytes": available_memory_bytes(),
    }
    devices, problems = [cpu], []
    for kind in GPU_KINDS:
        runtimes = runtimes_for(kind, backend)
        found: list[dict[str, Any]] = []
        for runtime in (r for r in runtimes if r != "torch" or torch_build() == kind):
            try:
                found += map(asdict, visible_gpus(kind, runtime))
            except InputError as error:
                problems.append(str(error))
        gpu = next((gpu for gpu in pci_gpus() if gpu.kind == kind), None)
        if gpu is not None and not any(device["runtime"] == runtimes[0] for device in found):
            problems += [f"{runtimes[0]} cannot use the {gpu.name}.", *obstacles(kind, runtimes[0])]
        devices += found
    problems = list(dict.fromkeys(problems + small_bars()))
    if "intel-extension-for-pytorch" in installed_versions() and not ipex_is_usable():
        problems.append(
            "IPEX does not match torch, and is not used: pip uninstall intel-extension-for-pytorch"
        )
    versions = {
        "xpu-llm": version("xpu-llm"),
        "python": platform.python_version(),
        "linux": platform.release(),
    }
    return {
        "versions": versions
        | installed_versions()
        | ({"NVIDIA driver": v} if (v := nvidia_driver_version()) else {}),
        "environment": {
            name: os.environ[name] for name in VISIBILITY_VARIABLES.values() if name in os.environ
        },
        "devices": devices,
        "pci_gpus": list(map(asdict, pci_gpus())),
        "problems": problems,
    }


def _examine(options: Namespace) -> tuple[Examined, Gpu | None]:
    """In another process, so that a crash there is a finding too."""
    with tempfile.TemporaryDirectory() as folder:
        args = replace(
            _model_to_check(options.config, Path(folder)), device=options.device, backend=options.backend
        )
        placement = Placement(args)
        if not (
            planned := plan(read_run_config(args, describe(args.weights_source()).model, placement))
        ).fits:
            raise RefusedError(report.verdict(planned, "the self-check"))
        (worker_config,) = first_configs(args, planned, placement)
        worker_config.gpu_use = worker_config.gpu_use and replace(worker_config.gpu_use, thorough=True)
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "xpu_llm.engine.examination"],
                input=msgspec.json.encode(worker_config),
                capture_output=True,
                env=engine_environment(worker_config),
                timeout=_EXAMINATION_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise UserError(f"It did not end within {_EXAMINATION_SECONDS} seconds.") from None
    if done.returncode:
        raise UserError(
            f"It ended with status {done.returncode}.\n{done.stderr.decode(errors='replace')[-2000:]}"
        )
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=Examined), planned.config.budget.gpu


def _read_speed(examined: Examined) -> float | None:
    """Of one token through the largest matrix, which a GPU's cache cannot hold."""
    speeds = [
        (finding.weight_bytes, finding.weight_bytes / finding.seconds)
        for finding in examined.findings
        if finding.chosen and finding.rows == 1 and finding.weight_bytes and finding.seconds
    ]
    return max(speeds)[1] if speeds else None


def _model_to_check(given: Path | None, folder: Path) -> EngineArgs:
    """Just enough layers for one of each kind, so that a large model's kernels fit too."""
    if given is None:
        (folder / "config.json").write_text(json.dumps(_CONFIG))
        return replace(_RUN, model=str(folder), load_in_low_bit="sym_int4")
    model, layers = read_model_spec(path := given.expanduser()), {}
    if not any(getattr(layer.mixer, "shared_layer", None) is not None for layer in model.layers):
        layers = {"num_hidden_layers": 1 + max(map(model.layers.index, model.layers))}
    args = replace(_RUN, load_in_low_bit=None if model.stored else "sym_int4")
    if is_gguf(path):
        return replace(args, model=str(path), hf_overrides=layers)
    ((config := json.loads(path.read_bytes())).get("text_config") or config).update(layers)
    (folder / "config.json").write_text(json.dumps(config))
    return replace(args, model=str(folder))


def _print_survey(result: dict[str, Any]) -> None:
    print("Versions:", ", ".join(f"{name} {number}" for name, number in result["versions"].items()))
    for name, value in result["environment"].items():
        print(f"{name}={value}")
    print("Devices:")
    for device in result["devices"]:
        size = f"{device['cores']} cores" if device["kind"] == "cpu" else format_bytes(device["memory_bytes"])
        free = f", {format_bytes(device['free_bytes'])} free" if device["free_bytes"] is not None else ""
        driver = f", driver {device['driver']}" if device.get("driver") else ""
        runtime = f", through {device['runtime']}" if device.get("runtime") else ""
        print(f"  {device['kind']}: {device['name']}, {size}{free}{driver}{runtime}")
    for gpu in result["pci_gpus"]:
        bar = f", BAR {format_bytes(gpu['bar_bytes'])}" if gpu["bar_bytes"] else ""
        print(f"  PCI: {gpu['name']}, kernel driver {gpu['driver']}{bar}")
    if len(result["devices"]) == 1 and not result["pci_gpus"]:
        print("  No Intel or NVIDIA GPU was found.")
    print("Problems:", *result["problems"] or ["None found."], sep="\n  ", flush=True)


def _print_self_check(check: dict[str, Any]) -> None:
    if "error" in check:
        print(f"The self-check failed. {check['error']}")
        return
    print(f"Self-check on {check['backend']}. Microseconds by rows; * marks what is used:")
    lines: dict[str, list[str]] = {}
    for kernel in check["kernels"]:
        outcome = f"FAILED ({kernel['fault']})" if kernel["fault"] else f"{kernel['seconds'] * 1e6:.0f}"
        lines.setdefault(f"{kernel['call']}, {kernel['candidate']}", []).append(
            f"{kernel['rows']}: {outcome}{'*' * kernel['chosen']}"
        )
    for name, outcomes in lines.items():
        print(f"  {name:<{min(_WIDEST_NAME, max(map(len, lines)))}}  {'   '.join(outcomes)}")
    if speed := check["read_bytes_per_second"]:
        rated = check["rated_bytes_per_second"]
        share = f", {speed / rated:.0%} of the rated {rated / 1e9:.0f} GB/s" if rated else ""
        print(f"One token reads the largest matrix at {speed / 1e9:.1f} GB/s{share}.")
