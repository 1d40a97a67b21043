"""Asks torch or OpenCL, in another process, for the GPUs in this machine."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.platforms.hardware import pci_gpus
from xpu_llm.platforms.oneapi import without_oneapi
from xpu_llm.spec.devices import DISPLAY_BYTES, Gpu, Runtime, catalogue, catalogue_twin

VISIBILITY_VARIABLES = {"xpu": "ZE_AFFINITY_MASK", "cuda": "CUDA_VISIBLE_DEVICES"}
_PROBES = {"torch": "probe", "OpenCL": "opencl"}
_PROBE_SECONDS = 120
# Without root, some drivers report all memory as free (oneapi-src/level-zero#133).
_SUSPECT_FREE_SHARE = 0.995
# Some Intel drivers give a GPU no name but its PCI id.
_INTEL_IDS = {
    0x56A0: "arc-a770-16gb",
    0xE20C: "arc-b570",
    0xE20B: "arc-b580",
    0xE212: "arc-pro-b50",
    0xE211: "arc-pro-b60",
    0xE223: "arc-pro-b70",
    0x0BDA: "max-1100",
    0x64A0: "arc-140v",
    0x7D51: "arc-140t",
    0x7D55: "arc-meteor-lake",
    0xB080: "arc-b390-panther-lake",
    0xB082: "arc-b390-panther-lake",
}


def visible_gpus(kind: str, runtime: Runtime, environment: Mapping[str, str] | None = None) -> list[Gpu]:
    """In the runtime's order."""
    command = [sys.executable, "-P", "-m", f"xpu_llm.platforms.{_PROBES[runtime]}", kind]
    inherited = without_oneapi(os.environ) if (kind, runtime) == ("xpu", "torch") else os.environ
    try:
        probe = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
            env={**inherited, **(environment or {})},
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"The {kind} driver did not answer within {_PROBE_SECONDS} seconds.") from None
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
        raise InputError(f"Asking {runtime} for its {kind} devices failed: {cause}")
    return [reported_gpu(kind, runtime, found) for found in json.loads(probe.stdout.splitlines()[-1])]


def usable_gpus(kind: str, runtime: Runtime) -> list[Gpu]:
    """An integrated GPU counts only if there is no other."""
    gpus = visible_gpus(kind, runtime)
    return [gpu for gpu in gpus if not gpu.integrated] or gpus


def tightest(gpus: Sequence[Gpu]) -> Gpu:
    """The one with the least room."""
    return min(gpus, key=lambda gpu: gpu.memory_bytes if gpu.free_bytes is None else gpu.free_bytes)


def isolating_environment(gpu: Gpu) -> dict[str, str]:
    """Shows a process this GPU alone, within the user's own mask.

    With two Arc GPUs visible, each GiB on one takes a GiB of the host too (intel/compute-runtime#986).
    """
    if gpu.kind == "cpu":
        return {}
    variable = VISIBILITY_VARIABLES[gpu.kind]
    mask = [entry.strip() for entry in os.environ.get(variable, "").split(",") if entry.strip()]
    if len(mask) == 1:
        return {variable: mask[0]}
    entries = mask or [str(index) for index in range(gpu.index + 3)]
    if gpu.kind == "cuda":
        return {variable: entries[gpu.index]}
    # torch may leave out an integrated GPU that the driver counts, so the numbers need not agree.
    for entry in dict.fromkeys([*entries[gpu.index :], *entries]):
        seen = visible_gpus(gpu.kind, gpu.runtime or "torch", {variable: entry})
        if [(other.name, other.uuid) for other in seen] == [(gpu.name, gpu.uuid)]:
            return {variable: entry}
    if gpu.runtime == "OpenCL":  # a second driver shows its own GPUs too; the engine goes by the address
        return {}
    raise InputError(f"No value of {variable} shows the {gpu.name} alone. Set one that does.")


def reported_gpu(kind: str, runtime: Runtime, found: dict[str, Any]) -> Gpu:
    """From what a probe describes."""
    device_id = found.pop("device_id")
    gpu = Gpu(kind=kind, runtime=runtime, **found)
    is_told = gpu.free_bytes is not None and gpu.free_bytes < _SUSPECT_FREE_SHARE * gpu.memory_bytes
    if kind == "xpu" and not gpu.integrated and not is_told:
        gpu = _with_unknown_use(gpu, device_id)
    is_listed = kind == "xpu" and device_id in _INTEL_IDS
    # The name comes first, since the 130V and the 140V share an id.
    twin = catalogue_twin(gpu.name) or (catalogue()[_INTEL_IDS[device_id]] if is_listed else None)
    if twin is not None:
        speeds = {name: getattr(twin, name) for name in ("bytes_per_second", "flops", "efficiency")}
        gpu = replace(gpu, catalogue_name=twin.catalogue_name, **speeds)
    elif re.search(r"Arc.* A\d", gpu.name):  # the whole A-series caps an allocation
        twin = catalogue()["arc-a770-16gb"]
    caps = gpu.max_allocation_bytes, twin and twin.max_allocation_bytes
    return replace(
        gpu, max_allocation_bytes=min((c for c in caps if c and c < gpu.memory_bytes), default=None)
    )


def _with_unknown_use(gpu: Gpu, device_id: int | None) -> Gpu:
    """torch tells no address, so any GPU of the same model may be this one."""
    own = [other for other in pci_gpus() if other.address == gpu.uuid]
    if any(other.drives_display for other in own or pci_gpus() if own or other.device_id == device_id):
        return replace(gpu, free_bytes=gpu.memory_bytes - DISPLAY_BYTES, is_free_assumed=True)
    return replace(gpu, free_bytes=None)
