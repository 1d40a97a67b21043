"""What is drafted with no flag, and when an MTP head is used."""

import json
import re

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, linked_copy
from tests.support.completions import complete, streamed
from tests.support.families import write_model
from tests.support.gpus import B70, StandIn
from tests.support.hub import stand_in_hub
from tests.support.mtp import following, write_with_head
from tests.support.servers import failed_start, serving
from xpu_llm.cli.main import main

FLAG, MTP, NONE = "--speculative-config", '{"method": "mtp"}', '{"method": "none"}'
TEXT = {"prompt": [2, 5, following(2, 5)], "max_tokens": 40}


def plan(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["plan", "--json", "--device", "cpu", *map(str, words)]) == status
    output = capsys.readouterr()
    return output.err if status == 2 else json.loads(output.out)


def accepted(server):
    metrics = server.http.get("/metrics").text
    return float(re.search(r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)", metrics, re.M)[1])


def without(trained, folder, pattern):
    tensors = load_file(path := linked_copy(trained, folder) / "model.safetensors")
    path.unlink()
    save_file({name: tensor for name, tensor in tensors.items() if not name.startswith(pattern)}, path)
    return folder


@pytest.mark.parametrize(
    "flags", [(FLAG, NONE), ("--async-scheduling",), ("-pp", 2), (FLAG, '{"method": "ngram"}')]
)
def test_the_head_is_planned_unless_a_flag_rules_it_out(trained, capsys, flags):
    assert plan(capsys, trained)["mtp_bytes"] > plan(capsys, trained, *flags)["mtp_bytes"] == 0


@pytest.mark.parametrize("sequences", [1, 4])
def test_what_fits_without_speculation_fits_by_default(trained, capsys, sequences):
    sizes = trained, "--max-model-len", 512, "--max-num-seqs", sequences, "--max-num-batched-tokens", 64
    sizes += "--num-gpu-blocks-override", 32
    least = plan(capsys, *sizes, FLAG, NONE, "--kv-offloading-size", 0)["per_device"]
    assert (
        plan(capsys, *sizes, "--memory-limit", least["peak_bytes"])["per_device"]["peak_bytes"]
        == least["peak_bytes"]
    )
    refused = plan(capsys, *sizes, "--memory-limit", least["peak_bytes"], FLAG, MTP, status=3)
    assert any(found["cost"] == "no MTP head (slower)" for found in refused["suggestions"])


def test_the_head_may_take_only_the_far_end_of_an_open_context(trained, tmp_path, capsys):
    edit_json(linked_copy(trained, tmp_path) / "config.json", max_position_embeddings=1 << 20)
    for limit, is_used in (("700MiB", True), ("340MiB", False)):
        usual, plain = (plan(capsys, tmp_path, "--memory-limit", limit, *f) for f in ((), (FLAG, NONE)))
        assert (usual["mtp_bytes"] > 0) == is_used == (plain["max_model_len"] > 32768)
        assert min(plain["max_model_len"], 32768) <= usual["max_model_len"] <= plain["max_model_len"]


def test_a_head_that_is_only_named_is_left_out_or_refused(trained, tmp_path, capsys):
    assert plan(capsys, folder := without(trained, tmp_path, "mtp."))["mtp_bytes"] == 0
    assert "holds none, though its config names one" in plan(capsys, folder, FLAG, MTP, status=2)
    assert (
        plan(capsys, folder, FLAG, json.dumps({"method": "qwen3_5_mtp", "model": str(trained)}))["mtp_bytes"]
        > 0
    )


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("llama", {}, "has none"),
        ("gemma4", {}, "-assistant"),
        ("deepseek_v3", {"model": "TRAINED"}, "it is for a qwen3_5 of 2 layers"),
        ("gemma3", {"model": "ASSISTANT"}, "it drafts for a Gemma 4"),
    ],
)
def test_a_head_that_is_absent_or_another_models_is_named(trained, tmp_path, capsys, name, config, cause):
    write_model(tmp_path / "model", name)
    assistant = write_with_head(tmp_path / "gemma", "gemma4")[0] if name == "gemma3" else ""
    text = (
        json.dumps({"method": "mtp"} | config)
        .replace("TRAINED", str(trained))
        .replace("ASSISTANT", str(assistant))
    )
    assert cause in plan(capsys, tmp_path / "model", FLAG, text, status=2)


def test_naming_gemmas_drafter_is_enough(tmp_path, capsys):
    assistant, _ = write_with_head(tmp_path, "gemma4")
    assert plan(capsys, tmp_path, FLAG, json.dumps({"model": str(assistant)}))["mtp_bytes"] > 0


@pytest.mark.parametrize("has_index", [False, True])
def test_a_plan_finds_a_head_on_the_hub_without_downloading_weights(trained, tmp_path, capsys, has_index):
    folder = linked_copy(trained, tmp_path / "model")
    if has_index:
        weight_map = dict.fromkeys(load_file(trained / "model.safetensors"), "a.safetensors")
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with stand_in_hub(tmp_path / "cache") as hub:
        hub.publish("owner/model", folder)
        assert plan(capsys, "owner/model")["mtp_bytes"] > 0
        assert not any(name.endswith(".safetensors") for name in hub.downloads())


@pytest.fixture(scope="module")
def served(trained, small_model):
    return trained, "--tokenizer", small_model, "--max-num-seqs", 1


@pytest.mark.parametrize("split", ["", pytest.param("-tp 2", marks=pytest.mark.slow)])
def test_a_server_drafts_with_no_flag_and_through_a_restart(served, split):
    long = TEXT | {"max_tokens": 500, "temperature": 1.0, "seed": 1}
    with serving(*served, *split.split(), FLAG, NONE) as plain:
        expected = complete(plain, **TEXT), complete(plain, **long)[0]
        assert accepted(plain) == 0
    with serving(*served, *split.split()) as server:
        assert "The MTP head drafts tokens" in server.log
        assert (complete(server, **TEXT), streamed(server, server.ranks[-1].kill, **long)) == expected
        assert accepted(server) > 0


def test_a_damaged_head_stops_only_a_run_that_asks_for_it(served, tmp_path):
    flags = without(served[0], tmp_path, "mtp.layers.0.mlp.up"), *served[1:]
    with serving(*flags) as server:
        assert complete(server, **TEXT)[0][0] == following(*TEXT["prompt"][1:])
        assert re.search("without its MTP head.*mtp.layers.0.mlp.up_proj", server.log)
    status, message = failed_start(*flags, FLAG, MTP)
    assert (status, "mtp.layers.0.mlp.up_proj" in message) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trained", "gemma4"])
def test_a_head_and_the_second_tier_on_triton(served, tmp_path, name):
    config, model = {"method": "mtp"}, served[0]
    if name != "trained":
        config["model"] = str(write_with_head(model := tmp_path / "model", name)[0])
    flags = model, *served[1:], "--max-model-len", 32, "--max-num-batched-tokens", 4, "--dtype", "float32"
    gpu, text = StandIn(tmp_path, B70), TEXT | {"max_tokens": 16}
    with serving(*flags, FLAG, NONE) as plain:
        expected = complete(plain, **text)[0]
    with serving(*flags, *gpu.flags, FLAG, json.dumps(config), "--step-timeout", 600, env=gpu.env) as server:
        assert complete(server, **text)[0] == expected
        assert "Warning" not in server.log
        assert name != "trained" or accepted(server) > 0
