import json
from pathlib import Path

import pytest

from tests.support import REPOSITORY
from tests.support.plans import planned
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.spec.devices import Gpu, catalogue, find_gpu

VERSION_1 = Path(__file__).parent / "data/device-v1.json"

# Stands in for torch in the probe's process: (name, GiB in all, GiB free or None, integrated).
FAKE_TORCH = """
from types import SimpleNamespace
CARDS = {gpus}

class xpu:
    device_count = CARDS.__len__

    def get_device_properties(index):
        name, total, _, integrated = CARDS[index]
        return SimpleNamespace(name=name, total_memory=total << 30, is_integrated_gpu=integrated)

    def mem_get_info(index):
        if CARDS[index][2] is None:
            raise RuntimeError("not supported")
        return CARDS[index][2] << 30, CARDS[index][1] << 30
"""


def test_every_figure_in_the_catalogue_has_a_source():
    for entry in json.loads((REPOSITORY / "xpu_llm/spec/devices.json").read_text()).values():
        assert entry["sources"].keys() == entry.keys() - {"name", "kind", "integrated", "sources"}


def test_names_ignore_case_and_may_be_short():
    assert (
        find_gpu("ARC-A770-16GB") == find_gpu("Arc A770") == find_gpu("a770") == catalogue()["arc-a770-16gb"]
    )
    assert all(find_gpu(name) == gpu for name, gpu in catalogue().items())
    for name in ("arc-b850", "arc", "a100-40gb", ""):
        with pytest.raises(InputError, match=r"no device named.*arc-b580"):
            find_gpu(name)


def test_a_version_1_file_opens_whole():
    assert find_gpu(str(VERSION_1)) == Gpu("Example card", "xpu", 6000 * MIB, 186.5e9, 3000 * MIB)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "newer xpu-llm"),
        ({"memory_mib": 0}, "memory_mib must be"),
        ({"memory_mib": None}, "has no memory_mib"),
        ({"memory_gib": 6}, "unknown key memory_gib"),
        ({"kind": "tpu"}, "xpu or cuda"),
    ],
)
def test_a_wrong_file_says_why(tmp_path, change, message):
    (tmp_path / "card.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    with pytest.raises(InputError, match=message):
        find_gpu(str(tmp_path / "card.json"))


def test_flags_describe_or_amend_a_gpu():
    assert planned("phi-4", "--card-memory 10GiB").config.budget.device_bytes == 9 * GIB
    gpu = planned("phi-4", "--device a770 --card-memory 8GiB --card-bandwidth 512").config.budget.gpu
    assert (gpu.memory_bytes, gpu.bytes_per_second, gpu.max_allocation_bytes) == (
        8 * GIB,
        512e9,
        4094 * MIB,
    )


@pytest.fixture
def with_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def plan_with(gpus, words="", **options):
        (tmp_path / "torch.py").write_text(FAKE_TORCH.format(gpus=gpus))
        return planned("Qwen3-0.6B", f"--device xpu --backend triton {words}", **options)

    return plan_with


def test_a_present_gpu_offers_what_it_has_free(with_gpus):
    gpus = [
        ("Graphics", 28, 28, True),
        ("Intel(R) Arc(TM) A770 Graphics", 16, 9, False),
        ("Other", 16, 5, False),
    ]
    budget = with_gpus(gpus).config.budget
    assert (budget.device_bytes, budget.gpu.max_allocation_bytes) == (9 * GIB, 4094 * MIB)
    assert with_gpus(gpus, "-tp 2").config.budget.device_bytes == 5 * GIB
    assert with_gpus([("Mute", 10, None, False)]).config.budget.device_bytes == 9 * GIB
    with pytest.raises(InputError, match="sees 2 xpu devices here, and the run needs 3"):
        with_gpus(gpus, "-tp 3")


def test_an_integrated_gpu_shares_the_budget_of_the_host(with_gpus):
    result = with_gpus([("Graphics", 28, 28, True)], available=5 * GIB)
    assert (
        result.device.peak_bytes == result.host.peak_bytes <= result.config.budget.device_bytes == 4.5 * GIB
    )
