import json
import re

import pytest

from tests.models.test_published_layouts import PUBLISHED
from tests.support import REPOSITORY
from tests.support.plans import planned, spec_of, write_config
from xpu_llm.base.sizes import GIB
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.popular_models import popular_models
from xpu_llm.cli.main import main
from xpu_llm.memory.speed import estimate
from xpu_llm.memory.suggestions import suggestions

DENSE, LLAMA = "Qwen/Qwen3.5-27B", "meta-llama/Llama-3.1-8B-Instruct"
FOUR_BITS = "--load-in-low-bit sym_int4"


def test_a_long_context_comes_before_idle_slots():
    plan = planned(DENSE, f"--device arc-pro-b60 {FOUR_BITS}")
    assert plan.limits.max_model_len >= 32768
    assert planned(LLAMA, "--device h100").limits.max_num_seqs == 256
    open_slots, one_slot = (
        planned(LLAMA, f"--device b580 {FOUR_BITS} {w}") for w in ("", "--max-num-seqs 1")
    )
    assert open_slots.limits.max_model_len >= 0.97 * one_slot.limits.max_model_len


@pytest.mark.parametrize("device", ["arc-a750", "arc-b580", "arc-pro-b60", "arc-b580,arc-a770-16gb"])
@pytest.mark.parametrize("model", [DENSE, "microsoft/phi-4", "google/gemma-3-27b-it"])
def test_the_first_suggestion_keeps_the_cards_and_a_useful_context(model, device):
    refused = planned(model, f"--device {device} --host-memory 64GiB")
    first = suggestions(refused)[0]
    assert (refused.fits, first.max_model_len >= 8192) == (False, True)
    assert not {"--tensor-parallel-size", "--host-memory"} & set(first.flags)
    assert "quality" in first.cost


def test_listed_cards_are_a_pipeline_in_their_order_with_layers_by_size():
    plan = planned(DENSE, f"--device arc-b580,arc-a770-16gb {FOUR_BITS}")
    smaller, larger = plan.limits.parallel.stage_layers
    assert (plan.fits, smaller < larger, plan.config.budget.gpus[0].name) == (True, True, "Arc B580")
    parallel = planned(DENSE, "--device b60,b60,b70,b70 -tp 2").limits.parallel
    assert (parallel.tensor, parallel.pipeline) == (2, 2)


@pytest.mark.parametrize("device", ["arc-130v", "arc-140v", "arc-140t", "meteor-lake", "panther-lake"])
def test_a_laptop_has_one_memory(device):
    words = f"--device {device} {FOUR_BITS} --host-memory"
    plan = planned("Qwen/Qwen3-30B-A3B", f"{words} 64GiB")
    assert (plan.fits, plan.offloaded_bytes, plan.device.peak_bytes) == (True, 0, plan.host.peak_bytes)
    refused = planned("Qwen/Qwen3-30B-A3B", f"{words} 16GiB")
    assert (refused.fits, refused.budget.device_bytes < 16 * GIB) == (False, True)


def test_the_estimates_are_those_that_the_docs_set_against_published_figures():
    rows = re.findall(
        r"^\| `(\S+)` \| `(\S+)` \| ([\d.]+) \| ([\d.]+) \| ([-+]\d+)% \|",
        (REPOSITORY / "docs/planning.md").read_text(),
        re.MULTILINE,
    )
    assert len(rows) >= 8
    for model, device, published, stated, error in rows:
        ours = estimate(
            planned(model, f"--device {device} {FOUR_BITS} --host-memory 128GiB")
        ).tokens_per_second
        assert (round(ours), round(100 * (ours / float(published) - 1))) == (int(stated), int(error)), model


def test_offloading_more_is_estimated_to_be_slower():
    words = f"--device b70 {FOUR_BITS} --max-model-len 4096 --n-cpu-moe"
    none, some, every = (estimate(planned("Qwen/Qwen3-30B-A3B", f"{words} {n}")) for n in (0, 10, 48))
    assert none.tokens_per_second > some.tokens_per_second > every.tokens_per_second
    assert none.first_token_seconds < some.first_token_seconds < every.first_token_seconds


def test_the_catalogue_has_the_shapes_of_the_published_configs(tmp_path):
    for name in ("meta-llama/Llama-3.1-8B-Instruct", "google/gemma-2-9b-it", "microsoft/phi-4"):
        assert popular_models()[name] == read_model_spec(write_config(tmp_path, name.partition("/")[2]))


@pytest.mark.parametrize("name", ["google/gemma-4-26B-A4B", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"])
def test_the_catalogue_has_the_layers_of_the_newer_families(name):
    assert popular_models()[name] == spec_of(PUBLISHED[name]["config"])


def test_each_model_that_a_card_can_run_plans_offline_with_its_flags(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["plan", "--device", "arc-b580", "--host-memory", "32GiB", "--json"]) == 0
    models = json.loads(capsys.readouterr().out)["models"]
    assert {"Qwen/Qwen3.6-35B-A3B", LLAMA} <= {entry["model"] for entry in models} < popular_models().keys()
    for entry in models:
        assert main(["plan", entry["model"], *entry["flags"], "--download-dir", str(tmp_path), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["max_model_len"] == entry["max_model_len"] >= 8192
    assert main(["plan", "--card-memory", "100MiB"]) == 3


def test_which_cards_leads_with_one_and_lists_a_few(tmp_path, capsys):
    words = ["plan", str(write_config(tmp_path, "Qwen1.5-32B-Chat")), "--users", "4"]
    counts = []
    for more in ([], ["--all"]):
        assert main([*words, *more]) == 0
        output = capsys.readouterr().out
        assert output.startswith("Recommended: 1 x arc-pro-b70 in rot4")
        counts.append(len(re.findall(r"^  \d+ x ", output, re.MULTILINE)))
    assert counts[0] == 8 < counts[1]
