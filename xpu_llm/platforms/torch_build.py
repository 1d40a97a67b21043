"""Which torch and companions are installed, from their metadata alone."""

import re
from functools import cache
from pathlib import Path

_PACKAGES = ("torch", "pyopencl", "triton", "triton-xpu", "pytorch-triton-xpu", "intel-extension-for-pytorch")


@cache
def installed_versions() -> dict[str, str]:
    from importlib.metadata import PackageNotFoundError, version  # slow, and a plan for a GPU needs none

    versions = {}
    for name in _PACKAGES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions


def torch_build() -> str | None:
    """cpu, xpu or cuda; None without torch. PyPI's build has no suffix, and is for CUDA."""
    if (version := installed_versions().get("torch")) is None:
        return None
    suffix = version.partition("+")[2]
    return suffix if suffix in ("cpu", "xpu") else "cuda"


def ipex_is_usable() -> bool:
    """IPEX ends the process when it is imported beside a torch of another minor version."""
    versions = [installed_versions().get(name, "") for name in ("torch", "intel-extension-for-pytorch")]
    return all(versions) and len({tuple(version.split(".")[:2]) for version in versions}) == 1


def nvidia_driver_version() -> str | None:
    try:
        found = re.search(r"\d{3}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        return None
    return found and found[0]
