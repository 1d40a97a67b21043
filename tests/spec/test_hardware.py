import json
import os
import subprocess
import sys

import pytest

from tests.support.plans import planned
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.cli import doctor
from xpu_llm.launch import device
from xpu_llm.platforms import hardware, present_gpus, torch_build
from xpu_llm.platforms.host import in_container
from xpu_llm.reports import report
from xpu_llm.spec.devices import Gpu


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for reader in (hardware.pci_gpus, hardware.may_have_gpu, hardware.obstacles, hardware.small_bars):
        monkeypatch.setattr(reader, "__defaults__", (tmp_path,))

    def install(slot, vendor, driver, torch="2.13.0+cpu"):
        (folder := tmp_path / "sys/bus/pci/devices" / slot).mkdir(parents=True)
        for name, value in (("vendor", vendor), ("class", "0x030000"), ("device", "0x56a0")):
            (folder / name).write_text(f"{value}\n")
        if driver:
            (tmp_path / driver).mkdir(exist_ok=True)
            (folder / "driver").symlink_to(tmp_path / driver)
        monkeypatch.setattr(torch_build, "installed_versions", lambda: {"torch": torch})
        return folder

    return install


@pytest.mark.parametrize(
    ("vendor", "driver", "advice"),
    [
        ("0x8086", "i915", ["intel-opencl-icd", "--device /dev/dri"]),
        ("0x8086", None, ["newer kernel"]),
        ("0x10de", "nouveau", ["For cuda: pip install", "ubuntu-drivers"]),
        ("0x10de", "nvidia", ["--gpus all"]),
    ],
)
def test_auto_says_why_it_cannot_use_a_gpu(machine, capsys, vendor, driver, advice):
    machine("0000:03:00.0", vendor, driver)
    assert planned("phi-4").config.budget.gpu is None
    message = capsys.readouterr().err
    assert all(words in message for words in ["Using the CPU", *advice])


def test_auto_is_silent_about_an_integrated_gpu(machine, capsys):
    machine("0000:00:02.0", "0x8086", "i915")
    assert (planned("phi-4").config.budget.gpu, capsys.readouterr().err) == (None, "")


def test_auto_prefers_a_gpu_unless_the_backend_is_for_the_cpu(machine, monkeypatch):
    machine("0000:03:00.0", "0x8086", "xe", torch="2.13.0+xpu")
    monkeypatch.setattr(device, "usable_gpus", lambda kind, runtime: [Gpu("Arc", kind, 16 * GIB)])
    assert planned("phi-4").config.budget.gpu.kind == "xpu"
    assert planned("phi-4", "--backend reference").config.budget.gpu is None
    for words in (
        "--device xpu --backend reference",
        "--device xpu --backend cuda",
        "--device cpu --backend xpu",
    ):
        with pytest.raises(InputError, match="does not run on"):
            planned("phi-4", words)


@pytest.mark.parametrize(
    ("torch", "seeing", "flags", "backend"),
    [
        ("2.13.0+cpu", ["OpenCL"], "", "opencl"),
        ("2.13.0", ["OpenCL"], "", "opencl"),
        ("2.13.0+xpu", ["OpenCL", "torch"], "--device xpu", "opencl"),
        ("2.13.0+xpu", ["OpenCL", "torch"], "--backend triton", "gpu"),
        ("2.13.0+xpu", ["torch"], "--device xpu", "gpu"),
    ],
)
def test_an_arc_gets_opencl_unless_only_torch_sees_it(machine, monkeypatch, torch, seeing, flags, backend):
    def usable_gpus(kind, runtime):
        return [Gpu("Arc", kind, 48 * GIB, runtime=runtime)] * (kind == "xpu" and runtime in seeing)

    machine("0000:03:00.0", "0x8086", "xe", torch=torch)
    monkeypatch.setattr(device, "usable_gpus", usable_gpus)
    assert f".{backend}." in planned("phi-4", flags).config.traits.implementation


@pytest.mark.parametrize(
    ("name", "is_used"), [("Intel(R) UHD Graphics 620", False), ("Intel(R) Arc(TM) 140V", True)]
)
def test_auto_takes_an_integrated_gpu_only_if_it_is_an_arc(machine, monkeypatch, name, is_used):
    machine("0000:00:02.0", "0x8086", "i915")
    monkeypatch.setattr(
        device, "usable_gpus", lambda kind, runtime: [Gpu(name, kind, 16 * GIB, integrated=True)]
    )
    assert (planned("phi-4").config.budget.gpu is not None) == is_used


@pytest.mark.parametrize(("bar_bytes", "is_small"), [(256 * MIB, True), (16 * GIB, False)])
def test_doctor_names_each_obstacle_with_its_remedy(machine, tmp_path, monkeypatch, bar_bytes, is_small):
    windows = [
        (0xA000_0000, 16 * MIB),
        (0, 1),
        (0x40_0000_0000, bar_bytes),
        *[(0, 1)] * 4,
        (0x80_0000_0000, 64 * GIB),
    ]
    lines = (f"0x{first:016x} 0x{first + size - 1:016x} 0x0000000000000000\n" for first, size in windows)
    (machine("0000:03:00.0", "0x8086", "xe") / "resource").write_text("".join(lines))
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/dri/renderD128").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *words, **named: False)  # root may open anything
        problems = " ".join(doctor._survey(None)["problems"])
    assert "usermod -aG render" in problems
    assert "apt install intel-opencl-icd" in problems
    assert problems.count("turn on Resizable BAR") == is_small

    (vendors := tmp_path / "etc/OpenCL/vendors").mkdir(parents=True)
    (vendors / "intel.icd").write_text("/usr/lib/x86_64-linux-gnu/intel-opencl/libigdrcl.so\n")
    assert len(hardware.obstacles("xpu", "OpenCL")) == is_small


@pytest.mark.parametrize(
    ("told", "display", "free"),
    [
        (9 * GIB, "enabled", 9 * GIB),
        (48 * GIB, "enabled", 47 * GIB),
        (None, "enabled", 47 * GIB),
        (48 * GIB, "disabled", None),
    ],
)
def test_all_memory_free_is_not_believed(machine, monkeypatch, told, display, free):
    (connector := machine("0000:03:00.0", "0x8086", "xe") / "drm/card1/card1-DP-1").mkdir(parents=True)
    (connector / "enabled").write_text(f"{display}\n")
    found = {"name": "Arc", "device_id": 0x56A0, "memory_bytes": 48 * GIB, "free_bytes": told}
    gpu = present_gpus.reported_gpu("xpu", "torch", found)
    assert gpu.free_bytes == free
    monkeypatch.setattr(device, "usable_gpus", lambda kind, runtime: [gpu])
    assert ("drives a display" in " ".join(report.choices(planned("phi-4")))) == (free == 47 * GIB)


# The structures as Level Zero's zes_api.h has them.
LEVEL_ZERO = """
#include <cstdint>
struct Pci { int type; void* next; uint32_t domain, bus, device, function; };
struct State { int type; void* next; int health; uint64_t free, size; };
static int list(uint32_t* n, intptr_t* out) { *n = 1; if (out) *out = 1L << 40; return 0; }
extern "C" {
int zesInit(int) { return 0; }
int zesDriverGet(uint32_t* count, intptr_t* handles) { return list(count, handles); }
int zesDeviceGet(intptr_t of, uint32_t* n, intptr_t* out) { return of >> 40 ? list(n, out) : 1; }
int zesDeviceEnumMemoryModules(intptr_t of, uint32_t* n, intptr_t* out) { return zesDeviceGet(of, n, out); }
int zesDevicePciGetProperties(void*, Pci* pci) { pci->bus = 26; return pci->type != 0x2; }
int zesMemoryGetState(void*, State* state) { state->free = 5L << 30; return state->type != 0x1e; }
}
"""


def test_level_zero_tells_the_free_memory(tmp_path):
    compiler = [
        os.environ.get("CXX", "c++"),
        "-xc++",
        "-shared",
        "-fPIC",
        "-",
        "-o",
        tmp_path / "libze_loader.so.1",
    ]
    subprocess.run(compiler, input=LEVEL_ZERO, text=True, check=True)
    program = "import json, xpu_llm.platforms.level_zero as z; print(json.dumps(z.free_bytes()))"
    told = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    )
    assert json.loads(told) == {"0000:1a:00.0": 5 * GIB}


@pytest.mark.parametrize(
    ("torch", "ipex", "usable"),
    [("2.8.0+xpu", "2.8.10+xpu", True), ("2.13.0", "2.8.0", False), ("2.8.0", "", False)],
)
def test_ipex_is_used_only_beside_its_own_torch(monkeypatch, torch, ipex, usable):
    monkeypatch.setattr(
        torch_build, "installed_versions", lambda: {"torch": torch, "intel-extension-for-pytorch": ipex}
    )
    assert torch_build.ipex_is_usable() == usable


def test_a_container_is_known_by_its_marks(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert not in_container(tmp_path)
    (tmp_path / ".dockerenv").touch()
    assert in_container(tmp_path)
