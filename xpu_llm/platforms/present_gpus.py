"""Asks torch, in another process, for the GPUs in this machine."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.spec.devices import Gpu, catalogue, catalogue_twin

VISIBILITY_VARIABLES = {"xpu": "ZE_AFFINITY_MASK", "cuda": "CUDA_VISIBLE_DEVICES"}
_PROBE_SECONDS = 120
# Some Intel drivers give a GPU no name but its PCI id.
_INTEL_IDS = {
    0x56A0: "arc-a770-16gb",
    0xE20C: "arc-b570",
    0xE20B: "arc-b580",
    0xE212: "arc-pro-b50",
    0xE211: "arc-pro-b60",
    0xE223: "arc-pro-b70",
    0x0BDA: "max-1100",
}


def visible_gpus(kind: str, environment: Mapping[str, str] | None = None) -> list[Gpu]:
    """In torch's order."""
    command = [sys.executable, "-P", "-m", "xpu_llm.platforms.probe", kind]
    try:
        probe = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
            env={**os.environ, **(environment or {})},
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"The {kind} driver did not answer within {_PROBE_SECONDS} seconds.") from None
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
        raise InputError(f"Asking torch for its {kind} devices failed: {cause}")
    return [reported_gpu(kind, found) for found in json.loads(probe.stdout.splitlines()[-1])]


def usable_gpus(kind: str) -> list[Gpu]:
    """An integrated GPU counts only if there is no other."""
    gpus = visible_gpus(kind)
    return [gpu for gpu in gpus if not gpu.integrated] or gpus


def tightest(gpus: Sequence[Gpu]) -> Gpu:
    """The one with the least room."""
    return min(gpus, key=lambda gpu: gpu.memory_bytes if gpu.free_bytes is None else gpu.free_bytes)


def isolating_environment(gpu: Gpu) -> dict[str, str]:
    """Shows a process this GPU alone, within the user's own mask.

    With two Arc GPUs visible, each GiB on one takes a GiB of the host too (intel/compute-runtime#986).
    """
    variable = VISIBILITY_VARIABLES[gpu.kind]
    mask = [entry.strip() for entry in os.environ.get(variable, "").split(",") if entry.strip()]
    if len(mask) == 1:
        return {variable: mask[0]}
    entries = mask or [str(index) for index in range(gpu.index + 3)]
    if gpu.kind == "cuda":
        return {variable: entries[gpu.index]}
    # torch may leave out an integrated GPU that the driver counts, so the numbers need not agree.
    for entry in dict.fromkeys([*entries[gpu.index :], *entries]):
        if [(c.name, c.uuid) for c in visible_gpus(gpu.kind, {variable: entry})] == [(gpu.name, gpu.uuid)]:
            return {variable: entry}
    raise InputError(f"No value of {variable} shows the {gpu.name} alone. Set one that does.")


def reported_gpu(kind: str, found: dict[str, Any]) -> Gpu:
    """From what probe.py describes."""
    device_id = found.pop("device_id")
    gpu = Gpu(kind=kind, **found)
    twin = (
        catalogue()[_INTEL_IDS[device_id]]
        if kind == "xpu" and device_id in _INTEL_IDS
        else catalogue_twin(gpu.name)
    )
    if twin is not None:
        return replace(
            gpu, bytes_per_second=twin.bytes_per_second, max_allocation_bytes=twin.max_allocation_bytes
        )
    if re.search(r"Arc.* A\d", gpu.name):  # the whole A-series caps an allocation
        return replace(gpu, max_allocation_bytes=catalogue()["arc-a770-16gb"].max_allocation_bytes)
    return gpu
