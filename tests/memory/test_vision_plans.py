"""When a plan has the vision tower, and within which limits."""

import json
from dataclasses import replace

import pytest

from tests.support.checkpoints import edit_json
from tests.support.plans import parse
from tests.support.vision import write_vision_model
from xpu_llm.base.sizes import MIB
from xpu_llm.cli.main import main
from xpu_llm.launch.start import checked_plan
from xpu_llm.memory.replanning import plan_restart

SIZES = "--max-model-len 512 --max-num-seqs 1 --max-num-batched-tokens 64 --kv-offloading-size 0"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    write_vision_model(folder := tmp_path_factory.mktemp("qwen"), "qwen3_vl", max_position_embeddings=1 << 20)
    return folder


@pytest.fixture
def plan(capsys):
    def plan(folder, words="", status=0):
        capsys.readouterr()
        assert main(["plan", "--json", "--device", "cpu", str(folder), *words.split()]) == status
        output = capsys.readouterr()
        return output.err if status == 2 else json.loads(output.out)

    return plan


@pytest.mark.parametrize("flag", ["--language-model-only", '--limit-mm-per-prompt {"image":0}'])
def test_a_flag_gives_its_memory_back(qwen, plan, flag):
    seeing, text = (plan(qwen, f"{SIZES} {words}") for words in ("", flag))
    assert (seeing["images"]["per_prompt"], text["images"]["per_prompt"]) == (32, 0)
    assert flag.split()[0] in text["images"]["left_out_because"]
    saved = seeing["per_device"]["peak_bytes"] - text["per_device"]["peak_bytes"]
    assert saved == pytest.approx(seeing["images"]["bytes"], abs=MIB)


def test_it_follows_the_limits(qwen, plan):
    usual = plan(qwen, SIZES)["images"]
    fewer = plan(qwen, f"{SIZES} --limit-mm-per-prompt image=2")["images"]
    smaller = plan(qwen, SIZES + ' --mm-processor-kwargs {"max_pixels":1024}')["images"]
    assert (fewer["per_prompt"], smaller["max_pixels"]) == (2, 1024)
    assert max(fewer["bytes"], smaller["bytes"]) < usual["bytes"]
    assert "max_pixels" in plan(qwen, '--mm-processor-kwargs {"max_pixels":"many"}', status=2)


@pytest.mark.parametrize("flag", ["", "--limit-mm-per-prompt image=2"])
def test_what_fits_as_text_is_never_refused(qwen, plan, flag):
    least = plan(qwen, f"{SIZES} --language-model-only")["per_device"]["peak_bytes"]
    found = plan(qwen, f"{SIZES} --memory-limit {least} {flag}")
    assert (found["per_device"]["peak_bytes"], found["images"]["bytes"]) == (least, 0)
    assert "no room" in found["images"]["left_out_because"]


def test_open_limits_shrink_before_it_is_left_out(qwen, plan):
    usual = plan(qwen, SIZES)["per_device"]["peak_bytes"]
    assert plan(qwen, f"{SIZES} --memory-limit {usual - 1}")["images"]["per_prompt"] == 4


def test_only_a_flag_lets_it_take_a_useful_context(qwen, plan):
    limit = plan(qwen, SIZES.replace("512", "2048"))["per_device"]["peak_bytes"]
    words = f"--memory-limit {limit} --max-num-seqs 1"
    unasked, asked = plan(qwen, words), plan(qwen, f"{words} --limit-mm-per-prompt image=1")
    assert "--limit-mm-per-prompt" in unasked["images"]["left_out_because"]
    assert unasked["max_model_len"] > 8192 > asked["max_model_len"]
    assert asked["images"]["per_prompt"] == 1


def test_a_run_that_cannot_compute_it_says_why(qwen, plan, tmp_path):
    assert "first 2 layers" in plan(qwen, "-pp 2")["images"]["left_out_because"]
    write_vision_model(tmp_path, "gemma3")
    assert plan(tmp_path)["images"]["per_prompt"]
    assert "in one step" in plan(tmp_path, "--max-num-batched-tokens 8")["images"]["left_out_because"]
    config = json.loads((tmp_path / "config.json").read_text())
    edit_json(tmp_path / "config.json", vision_config=config["vision_config"] | {"hidden_act": "unheard"})
    assert "hidden_act" in plan(tmp_path)["images"]["left_out_because"]


def test_a_restart_with_less_memory_keeps_it(qwen, small_model):
    first = checked_plan(parse(f"--model {qwen} --tokenizer {small_model} --device cpu")).plan
    now = replace(first.config.budget, available_bytes=first.host.peak_bytes // 2)
    again = plan_restart(first, now)
    assert again.limits != first.limits
    assert again.limits.images == first.limits.images is not None
