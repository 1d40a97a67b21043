"""The GPUs that the kernel shows, whether or not torch can use them, and what stands in torch's way."""

import os
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path

from xpu_llm.platforms.host import ROOT, read_text
from xpu_llm.platforms.torch_build import torch_build

_VENDORS = {"0x8086": ("xpu", "Intel"), "0x10de": ("cuda", "NVIDIA")}
_INTEGRATED_SLOT = ":00:02.0"


@dataclass(frozen=True)
class PciGpu:
    kind: str
    name: str
    integrated: bool
    driver: str | None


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
            found.append(PciGpu(kind, name, kind == "xpu" and device.name.endswith(_INTEGRATED_SLOT), driver))
    return found


def may_have_gpu(root: Path = ROOT) -> bool:
    """WSL2 and some sandboxes show only a device file."""
    return bool(pci_gpus(root)) or any((root / "dev" / name).exists() for name in ("dxg", "nvidiactl", "dri"))


def obstacles(kind: str, root: Path = ROOT) -> list[str]:
    """Why torch may see no device of this kind, each with what mends it."""
    gpus, found = [gpu for gpu in pci_gpus(root) if gpu.kind == kind], []
    if not gpus and not (root / "dev/dxg").exists():
        found.append(f"The system shows no {'Intel' if kind == 'xpu' else 'NVIDIA'} GPU.")
    if (build := torch_build()) != kind:
        index = " --index-url https://download.pytorch.org/whl/xpu" if kind == "xpu" else ""
        state = f"is the build for {build}" if build else "is not installed"
        found.append(f"torch {state}. For {kind}: pip install --force-reinstall torch==2.13.0{index}")
    if gpus:
        found += _intel_obstacles(gpus, root) if kind == "xpu" else _nvidia_obstacles(gpus, root)
    return found


def _intel_obstacles(gpus: list[PciGpu], root: Path) -> list[str]:
    found, nodes = [], list(root.glob("dev/dri/renderD*"))
    if not any(gpu.driver in ("i915", "xe") for gpu in gpus):
        found.append(
            "Neither kernel driver, i915 or xe, has the GPU. Install a newer kernel and linux-firmware."
        )
    elif not nodes:
        found.append("/dev/dri has no render node. Start a container with --device /dev/dri.")
    elif not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        found.append(
            f"This user may not open {nodes[0]}. Run 'sudo usermod -aG render $USER' and log in again."
        )
    if not (find_library("ze_loader") and find_library("ze_intel_gpu")):
        found.append(
            "Intel's Level Zero driver is missing: "
            "sudo apt install libze1 libze-intel-gpu1 libze-dev intel-ocloc"
        )
    return found


def _nvidia_obstacles(gpus: list[PciGpu], root: Path) -> list[str]:
    if not any(gpu.driver == "nvidia" for gpu in gpus):
        return ["NVIDIA's kernel driver does not have the GPU. On Ubuntu: sudo ubuntu-drivers install"]
    if not (root / "dev/nvidiactl").exists():
        return ["/dev/nvidiactl is missing. Start a container with --gpus all."]
    return []
