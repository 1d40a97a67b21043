import json
from pathlib import Path

import pytest

from tests.support import REPOSITORY
from tests.support.plans import planned
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.spec.devices import Card, catalogue, find_card

VERSION_1 = Path(__file__).parent / "data/device-v1.json"

# Stands in for torch in the probe's process: (name, GiB in all, GiB free or None, integrated).
FAKE_TORCH = """
from types import SimpleNamespace
CARDS = {cards}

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
        assert entry["sources"].keys() == entry.keys() - {"name", "kind", "sources"}


def test_names_ignore_case_and_may_be_short():
    assert (
        find_card("ARC-A770-16GB")
        == find_card("Arc A770")
        == find_card("a770")
        == catalogue()["arc-a770-16gb"]
    )
    assert all(find_card(name) == card for name, card in catalogue().items())
    for name in ("arc-b850", "arc", "a100-40gb", ""):
        with pytest.raises(InputError, match=r"no device named.*arc-b580"):
            find_card(name)


def test_a_version_1_file_opens_whole():
    assert find_card(str(VERSION_1)) == Card("Example card", "xpu", 6000 * MIB, 186.5e9, 3000 * MIB)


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
        find_card(str(tmp_path / "card.json"))


def test_flags_describe_or_amend_a_card():
    assert planned("phi-4", "--card-memory 10GiB").wish.budget.device_bytes == 9 * GIB
    card = planned("phi-4", "--device a770 --card-memory 8GiB --card-bandwidth 512").wish.budget.card
    assert (card.memory_bytes, card.bytes_per_second, card.max_allocation_bytes) == (
        8 * GIB,
        512e9,
        4094 * MIB,
    )


@pytest.fixture
def with_cards(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def plan_with(cards, words="", **options):
        (tmp_path / "torch.py").write_text(FAKE_TORCH.format(cards=cards))
        return planned("Qwen3-0.6B", f"--device xpu {words}", **options)

    return plan_with


def test_a_present_card_offers_what_it_has_free(with_cards):
    cards = [
        ("Graphics", 28, 28, True),
        ("Intel(R) Arc(TM) A770 Graphics", 16, 9, False),
        ("Other", 16, 5, False),
    ]
    budget = with_cards(cards).wish.budget
    assert (budget.device_bytes, budget.card.max_allocation_bytes) == (9 * GIB, 4094 * MIB)
    assert with_cards(cards, "-tp 2").wish.budget.device_bytes == 5 * GIB
    assert with_cards([("Mute", 10, None, False)]).wish.budget.device_bytes == 9 * GIB
    with pytest.raises(InputError, match="sees 2 xpu devices here, and the run needs 3"):
        with_cards(cards, "-tp 3")


def test_an_integrated_gpu_shares_the_budget_of_the_host(with_cards):
    result = with_cards([("Graphics", 28, 28, True)], available=5 * GIB)
    assert result.device.peak_bytes == result.host.peak_bytes <= result.wish.budget.device_bytes == 4.5 * GIB
