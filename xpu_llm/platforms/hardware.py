"""The GPUs that the kernel shows, whether or not they can be used, and what stands in the way."""

import os
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path

from xpu_llm.base.sizes import GIB, format_bytes
from xpu_llm.platforms.host import ROOT, read_text
from xpu_llm.platforms.torch_build import torch_build
from xpu_llm.spec.devices import Runtime

_VENDORS = {"0x8086": ("xpu", "Intel"), "0x10de": ("cuda", "NVIDIA")}
_INTEGRATED_SLOT = ":00:02.0"
_LEAST_BAR_BYTES = 2 * GIB  # a resized one covers the whole card; otherwise it has 256 MiB


@dataclass(frozen=True)
class PciGpu:
    kind: str
    name: str
    integrated: bool
    driver: str | None
    address: str
    device_id: int
    bar_bytes: int | None  # the largest window through which the processor reaches its memory
    drives_display: bool


def pci_gpus(root: Path = ROOT) -> list[PciGpu]:
    found = []
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        vendor, device_class, device_id = (
            read_text(device / name).strip() for name in ("vendor", "class", "device")
        )
        if vendor in _VENDORS and device_class.startswith("0x03"):
            kind, maker = _VENDORS[vendor]
            driver = (device / "driver").resolve().name if (device / "driver").exists() else None
            name = f"{maker} GPU {device_id} at {device.name}"
            integrated = kind == "xpu" and device.name.endswith(_INTEGRATED_SLOT)
            has_display = any(
                read_text(path).strip() == "enabled" for path in device.glob("drm/card*/*/enabled")
            )
            bar_bytes = _largest_bar_bytes(device)
            found.append(
                PciGpu(
                    kind, name, integrated, driver, device.name, int(device_id, 16), bar_bytes, has_display
                )
            )
    return found


def may_have_gpu(root: Path = ROOT) -> bool:
    """WSL2 and some sandboxes show only a device file."""
    return bool(pci_gpus(root)) or any((root / "dev" / name).exists() for name in ("dxg", "nvidiactl", "dri"))


def obstacles(kind: str, runtime: Runtime, root: Path = ROOT) -> list[str]:
    """Why the runtime may see no device of this kind, each with what mends it."""
    if kind == "cpu":
        return ["Intel's OpenCL runtime for x86 processors is an extra: pip install 'xpu-llm[opencl-cpu]'"]
    gpus, found = [gpu for gpu in pci_gpus(root) if gpu.kind == kind], []
    if not gpus and not (root / "dev/dxg").exists():
        found.append(f"The system shows no {'Intel' if kind == 'xpu' else 'NVIDIA'} GPU.")
    if runtime == "torch" and (build := torch_build()) != kind:
        index = " --index-url https://download.pytorch.org/whl/xpu" if kind == "xpu" else ""
        state = f"is the build for {build}" if build else "is not installed"
        found.append(f"torch {state}. For {kind}: pip install --force-reinstall torch==2.13.0{index}")
    if kind == "cuda":
        return found + (_nvidia_obstacles(gpus, root) if gpus else [])
    if gpus:
        found += _intel_obstacles(gpus, root)
    if gpus or (root / "dev/dxg").exists():
        found += _missing_intel_driver(runtime, root)
    return found + small_bars(root)


def small_bars(root: Path = ROOT) -> list[str]:
    """With one, Intel's driver hides a card under xe, and is slow under i915 (intel/compute-runtime#997)."""
    return [
        f"The {gpu.name} has a small BAR, of {format_bytes(gpu.bar_bytes)}. In the computer's "
        "firmware settings, turn on Resizable BAR and Above 4G Decoding, and turn off CSM."
        for gpu in pci_gpus(root)
        if gpu.kind == "xpu" and not gpu.integrated and gpu.bar_bytes and gpu.bar_bytes < _LEAST_BAR_BYTES
    ]


def _largest_bar_bytes(device: Path) -> int | None:
    """The first six lines of `resource` are the BARs: a first address, a last one and flags."""
    windows = [
        [int(word, 16) for word in line.split()] for line in read_text(device / "resource").splitlines()
    ]
    return max((last + 1 - first for first, last, _ in windows[:6] if last), default=None)


def _intel_obstacles(gpus: list[PciGpu], root: Path) -> list[str]:
    nodes = sorted(root.glob("dev/dri/renderD*"))
    if not any(gpu.driver in ("i915", "xe") for gpu in gpus):
        return ["Neither kernel driver, i915 or xe, has the GPU. Install a newer kernel and linux-firmware."]
    if not nodes:
        return ["/dev/dri has no render node. Start a container with --device /dev/dri."]
    return [
        f"This user may not open {node}. Run 'sudo usermod -aG render $USER' and log in again."
        for node in nodes
        if not os.access(node, os.R_OK | os.W_OK)
    ][:1]


def _missing_intel_driver(runtime: Runtime, root: Path) -> list[str]:
    if runtime == "torch":
        packages = "libze1 libze-intel-gpu1 libze-dev intel-ocloc"
        is_there = find_library("ze_loader") and find_library("ze_intel_gpu")
        return [] if is_there else [f"Intel's Level Zero driver is missing: sudo apt install {packages}"]
    if any("libigdrcl" in read_text(entry) for entry in root.glob("etc/OpenCL/vendors/*.icd")):
        return []
    return [
        "Intel's OpenCL driver is missing: sudo apt install intel-opencl-icd "
        "(on Fedora intel-opencl, on Arch intel-compute-runtime)."
    ]


def _nvidia_obstacles(gpus: list[PciGpu], root: Path) -> list[str]:
    if not any(gpu.driver == "nvidia" for gpu in gpus):
        return ["NVIDIA's kernel driver does not have the GPU. On Ubuntu: sudo ubuntu-drivers install"]
    if not (root / "dev/nvidiactl").exists():
        return ["/dev/nvidiactl is missing. Start a container with --gpus all."]
    return []
