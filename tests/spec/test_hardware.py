import pytest

from tests.support.plans import planned
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import GIB
from xpu_llm.launch import device
from xpu_llm.platforms import hardware, torch_build
from xpu_llm.platforms.host import in_container
from xpu_llm.spec.devices import Gpu


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for reader in (hardware.pci_gpus, hardware.may_have_gpu, hardware.obstacles):
        monkeypatch.setattr(reader, "__defaults__", (tmp_path,))

    def install(slot, vendor, driver, torch="2.13.0+cpu"):
        (folder := tmp_path / "sys/bus/pci/devices" / slot).mkdir(parents=True)
        for name, value in (("vendor", vendor), ("class", "0x030000"), ("device", "0x56a0")):
            (folder / name).write_text(f"{value}\n")
        if driver:
            (tmp_path / driver).mkdir(exist_ok=True)
            (folder / "driver").symlink_to(tmp_path / driver)
        monkeypatch.setattr(torch_build, "installed_versions", lambda: {"torch": torch})

    return install


@pytest.mark.parametrize(
    ("vendor", "driver", "advice"),
    [
        ("0x8086", "i915", ["whl/xpu", "--device /dev/dri"]),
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
    monkeypatch.setattr(device, "usable_gpus", lambda kind: [Gpu("Arc", kind, 16 * GIB)])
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
