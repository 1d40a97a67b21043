"""A config ties the head to the embedding, and the checkpoint stores another."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.built_checkpoints import build, edit_tensors
from tests.support.checkpoints import edit_json
from tests.support.lowbit import logits, relative_error
from tests.support.starting import (
    PROMPT,
    configs_for,
    generated_tokens,
    runner_for,
    served_error,
    served_tokens,
)
from xpu_llm import LLM, InputError, SamplingParams, optimize_model
from xpu_llm.cli.main import main
from xpu_llm.transformers import AutoModelForCausalLM

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
HEAD_BYTES = 320 * 128 * 4
theirs = transformers.AutoModelForCausalLM.from_pretrained


def store_head(folder, change=lambda table: table.roll(1, 0)):
    edit_tensors(folder, lambda tensors: tensors.update({HEAD: change(tensors[EMBEDDING].clone())}))


def in_the_middle(table):
    table[160] *= 2
    return table


def into_shards(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {name: "b.safetensors" if name == HEAD else "a.safetensors" for name in tensors}
    for shard in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def weights_bytes(planned):
    return planned["per_device"]["weights_bytes"]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_it_is_planned_and_gives_transformers_tokens(folder, plan, is_sharded):
    tied_bytes, tied_tokens = weights_bytes(plan(folder)), served_tokens(folder)
    store_head(folder)
    if is_sharded:
        into_shards(folder)
    assert weights_bytes(plan(folder)) == tied_bytes + HEAD_BYTES
    assert served_tokens(folder) == generated_tokens(theirs(folder)) != tied_tokens


def test_only_an_exact_copy_stays_tied(folder, plan):
    tied_bytes = weights_bytes(plan(folder))
    store_head(folder, lambda table: table)
    assert weights_bytes(plan(folder)) == tied_bytes
    store_head(folder, in_the_middle)
    assert weights_bytes(plan(folder)) == tied_bytes + HEAD_BYTES


def test_a_plan_finds_it_on_the_hub_without_downloading(folder, plan, hub):
    tied_bytes = weights_bytes(plan(folder))
    store_head(folder)
    hub.publish("team/model", folder)
    assert weights_bytes(plan("team/model")) == tied_bytes + HEAD_BYTES
    assert hub.downloads() == {"config.json"}


def test_a_difference_that_shows_only_after_downloading_is_planned(folder, hub):
    store_head(folder, in_the_middle)
    hub.publish("team/model", folder)
    (config,) = configs_for("team/model")
    assert not runner_for(config).decoder.model.tied_head


def test_a_draft_models_counts_too(original, folder, plan):
    words = original, "--speculative-config", json.dumps({"model": str(folder)})
    tied_bytes = weights_bytes(plan(*words))
    store_head(folder)
    assert weights_bytes(plan(*words)) > tied_bytes


def test_a_quantized_checkpoints_head_is_used(folder, tmp_path):
    store_head(folder)
    config = {"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": True, "lm_head": True}
    floats = theirs(build(folder, tmp_path / "gptq", config))
    (tmp_path / "gptq/tokenizer.json").symlink_to(folder / "tokenizer.json")
    assert served_error(tmp_path / "gptq", floats) < 0.2
    assert (
        relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "gptq")), logits(floats)) < 0.1
    )


@pytest.mark.parametrize(
    "load",
    [
        lambda folder: AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int8"),
        lambda folder: optimize_model(theirs(folder), "sym_int8"),
    ],
    ids=["from_pretrained", "optimize_model"],
)
def test_the_api_saves_it_for_the_server(folder, tmp_path, load):
    store_head(folder)
    (model := load(folder)).save_low_bit(tmp_path / "saved")
    assert served_error(tmp_path / "saved", model) < 0.2
    assert torch.equal(logits(AutoModelForCausalLM.load_low_bit(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("arguments", [{}, {"load_in_4bit": True}])
def test_the_api_makes_up_no_head_for_an_untied_config(folder, arguments):
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(InputError, match=f"lacks the tensor {HEAD}"):
        AutoModelForCausalLM.from_pretrained(folder, **arguments)


@pytest.mark.slow
def test_several_ranks_use_it(folder):
    store_head(folder)
    with LLM(folder, device="cpu", max_model_len=64, pipeline_parallel_size=2) as llm:
        (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert list(result.outputs[0].token_ids) == generated_tokens(theirs(folder))


@pytest.mark.slow
def test_quantize_saves_it(folder, tmp_path):
    store_head(folder)
    assert (
        main(["quantize", str(folder), "--load-in-low-bit", "sym_int8", "-o", str(tmp_path / "saved")]) == 0
    )
    saved = AutoModelForCausalLM.load_low_bit(tmp_path / "saved")
    assert relative_error(logits(saved), logits(theirs(folder))) < 0.1
