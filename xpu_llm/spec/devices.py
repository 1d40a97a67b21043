"""GPUs: from the catalogue, from a user's file, or as a present one reports itself."""

import difflib
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB

GPU_KINDS = ("xpu", "cuda")
Runtime = Literal["torch", "OpenCL"]
DISPLAY_BYTES = 1024 * MIB  # an allowance for a desktop with a browser
_FILE_VERSION = 1
_INTEGRATED_SHARE = 0.94  # of main memory, which Intel's driver on Linux reports as the GPU's
_KEYS = (
    "format_version",
    "name",
    "kind",
    "memory_mib",
    "bandwidth_gb_per_s",
    "fp16_tflops",
    "efficiency",
    "max_allocation_mib",
    "integrated",
    "sources",
)


@dataclass(frozen=True)
class Gpu:
    name: str
    kind: str  # of GPU_KINDS, or cpu for an OpenCL runtime that stands in for a GPU
    memory_bytes: int
    bytes_per_second: float | None = None
    max_allocation_bytes: int | None = None
    integrated: bool = False  # its memory is the host's
    flops: float | None = None  # of its matrix units, in float16
    efficiency: float = 1  # what engines reach of both speeds, against other GPUs
    catalogue_name: str | None = None
    # Known for a GPU that is present:
    free_bytes: int | None = None
    runtime: Runtime | None = None  # through which it was found
    index: int = 0  # among those that the runtime sees
    uuid: str = ""
    driver: str | None = None
    is_free_assumed: bool = False  # the driver did not tell, and a display takes some


@dataclass(frozen=True)
class GpuUse:
    """How an engine may use its GPU. The sizes leave out the driver's reserve."""

    gpu: Gpu
    planned_bytes: int
    allowed_bytes: int
    graphs: bool = True
    thorough: bool = False  # the self-check times every candidate, whatever it remembers
    rank: int = 0


@cache
def catalogue() -> dict[str, Gpu]:
    entries = Fields.read(Path(__file__).with_name("devices.json"))
    return {key: replace(_gpu(entries.section(key), key), catalogue_name=key) for key in entries.values}


def find_gpu(name: str, host_bytes: int | None = None) -> Gpu:
    """A catalogue name, which may lose words where that leaves no doubt (`b580`, `h100`), or a file."""
    if name.lower().endswith(".json") or "/" in name:
        path = Path(name).expanduser()
        return _gpu(Fields.read(path), path.stem)
    words = _words(name)
    if words and len(matches := [gpu for key, gpu in catalogue().items() if words <= _words(key)]) == 1:
        if matches[0].integrated and host_bytes:
            return replace(matches[0], memory_bytes=int(_INTEGRATED_SHARE * host_bytes))
        return matches[0]
    close = difflib.get_close_matches(name.lower(), catalogue(), n=1)
    raise InputError(
        f"There is no device named {name!r}.{f' Did you mean {close[0]}?' if close else ''} "
        f"Known: cpu, xpu, cuda, {', '.join(catalogue())}. "
        "Describe any other with --card-memory or a .json file."
    )


def catalogue_twin(reported_name: str) -> Gpu | None:
    """The entry whose model number is in the name that a driver reports."""
    reported = _words(reported_name)
    for key, gpu in catalogue().items():
        if (
            numbers := {word for word in _words(key) if re.search(r"\d{2}[a-z]?$", word)}
        ) and numbers <= reported:
            return gpu
    return None


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def _gpu(fields: Fields, default_name: str) -> Gpu:
    if (version := fields.count("format_version", _FILE_VERSION)) > _FILE_VERSION:
        raise InputError(f"{fields.origin} has format_version {version}, which needs a newer xpu-llm.")
    if unknown := fields.values.keys() - _KEYS:
        raise InputError(f"{fields.origin} has the unknown key {min(unknown)}. Known: {', '.join(_KEYS)}.")
    if (kind := fields.text("kind").lower()) not in GPU_KINDS:
        raise fields.invalid("kind", " or ".join(GPU_KINDS))
    return Gpu(
        name=fields.text("name", default_name),
        kind=kind,
        memory_bytes=fields.count("memory_mib") * MIB,
        bytes_per_second=fields.number("bandwidth_gb_per_s") * 1e9
        if "bandwidth_gb_per_s" in fields
        else None,
        max_allocation_bytes=fields.count("max_allocation_mib") * MIB
        if "max_allocation_mib" in fields
        else None,
        integrated=fields.flag("integrated", False),
        flops=fields.number("fp16_tflops") * 1e12 if "fp16_tflops" in fields else None,
        efficiency=fields.number("efficiency") if "efficiency" in fields else 1,
    )


@dataclass(frozen=True)
class RankResources:
    machine: str  # its id in the cluster
    address: str
    available_bytes: int  # on the whole machine, as are the cores
    cores: int
    gpu: Gpu | None = None
    has_server: bool = False
