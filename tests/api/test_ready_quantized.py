"""Checkpoints that other tools quantized, against those tools' weights in transformers' own model."""

import copy
import json
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import REPOSITORY
from tests.support.built_checkpoints import build, edit_tensors
from tests.support.checkpoints import edit_json, linked_copy, write_checkpoint
from tests.support.gpus import A770, StandIn
from tests.support.lowbit import IDS, formats, logits, relative_error
from tests.support.quantized import (
    EVEN_SHAPE,
    WRITERS,
    dequantized,
    dequantized_model,
    write_many,
    write_source,
)
from tests.support.quantized_checks import typical_error
from xpu_llm import InputError, RefusedError
from xpu_llm import transformers as ours
from xpu_llm.base.sizes import MIB
from xpu_llm.lowbit.layers import LowBitLinear

load = ours.AutoModelForCausalLM.from_pretrained
load_floats = transformers.AutoModelForCausalLM.from_pretrained

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
ACT_ORDER = GPTQ | {"desc_act": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
VALUE, UP = "model.layers.0.self_attn.v_proj", "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def source(small_model, tmp_path_factory):
    write_source(folder := tmp_path_factory.mktemp("source"), small_model, eos_token_id=None)
    return folder


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    return write_many(source, {name: tmp_path_factory.mktemp("written") for name in WRITERS})


@pytest.fixture
def gptq(source, tmp_path):
    build(source, tmp_path / "gptq", GPTQ)
    return tmp_path / "gptq"


def build_mixed(source, folder, config):
    """One projection has 8 bits. Returns the weights."""
    wider = {"bits": 8, "sym": True, "desc_act": False}
    build(source, folder, config | {"dynamic": {VALUE: wider}})
    build(source, other := folder / "wider", config | wider)
    theirs = {name: t for name, t in load_file(other / "model.safetensors").items() if VALUE in name}
    edit_tensors(folder, lambda tensors: tensors.update(theirs))
    return dequantized(folder) | {VALUE: dequantized(other)[VALUE]}


def assert_has_weights(model, weights, most_error=1e-3):
    assert set(formats(model)) == set(weights)
    for name, expected in weights.items():
        assert relative_error(model.get_submodule(name).weight.clone(), expected) < most_error, name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Held wider")
@pytest.mark.parametrize("name", WRITERS)
def test_the_weights_and_the_logits_are_the_tools_own(source, written, name):
    model, report = load(written[name], dtype=torch.float32, output_loading_info=True)
    most_error = 3e-3 if name == "nvfp4" else 1e-3  # compressed-tensors decodes it to bfloat16
    assert_has_weights(model, weights := dequantized(written[name]), most_error)
    assert not any(report.values())
    assert relative_error(logits(model), logits(dequantized_model(source, weights))) < 0.05


@pytest.mark.slow
def test_awq_as_ipex_llms_users_load_it(written):
    expected, config = logits(load(written["awq"])), transformers.AwqConfig(bits=4, group_size=64)
    for arguments in (
        {"load_in_4bit": True},
        {"load_in_low_bit": "asym_int4"},
        {"quantization_config": config},
    ):
        assert torch.equal(logits(load(written["awq"], **arguments)), expected)


def test_arguments_that_agree_change_nothing(source, tmp_path):
    build(source, tmp_path, GPTQ | {"sym": True})
    expected, config = logits(load(tmp_path)), transformers.GPTQConfig(bits=4)
    for arguments in (
        {"load_in_low_bit": "asym_int4"},
        {"load_in_4bit": True, "quantization_config": config},
    ):
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert torch.equal(logits(load(tmp_path, **arguments)), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"load_in_low_bit": "nf4"}, r"already quantized \(4-bit gptq\).*asks for nf4"),
        ({"load_in_low_bit": "sym_int4"}, "asks for sym_int4"),
        ({"load_in_8bit": True}, "asks for 8 bits"),
        ({"quantization_config": transformers.GPTQConfig(bits=8)}, "asks for 8 bits"),
        ({"quantization_config": transformers.GPTQConfig(bits=4, group_size=64)}, "another group_size"),
        ({"quantization_config": transformers.AwqConfig()}, "asks for awq"),
    ],
)
def test_an_argument_that_contradicts_the_checkpoint_is_named(gptq, arguments, message):
    with pytest.raises(InputError, match=message):
        load(gptq, **arguments)


def test_an_argument_without_effect_is_named(gptq):
    with pytest.warns(UserWarning, match="modules_to_not_convert has no effect on a quantized"):
        load(gptq, modules_to_not_convert=["mlp"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (GPTQ | {"quant_method": "exl2"}, "'exl2' is not supported"),
        (GPTQ | {"bits": 8}, r"down_proj\.qweight .* config\.json"),
        (GPTQ | {"sym": True}, r"down_proj\.qzeros .* zero point"),
        (None, r"down_proj\.qweight .* no quantization_config"),
    ],
)
def test_a_config_that_is_unsupported_or_untrue_is_named(gptq, config, message):
    edit_json(gptq / "config.json", quantization_config=config)
    with pytest.raises(InputError, match=message):
        load(gptq)


def without(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(f"{UP}.scales"), f"lacks the tensor {UP}.scales"),
        (without(UP), f"lacks the tensor {UP}.weight"),
        (without("lm_head"), "lacks the tensor lm_head.weight"),
        (lambda t: t.update({"model.layers.0.mlp.act_fn.scales": torch.ones(192)}), "scales an activation"),
    ],
)
def test_tensors_that_are_missing_or_unaccounted_for_are_named(gptq, change, message):
    edit_tensors(gptq, change)
    with pytest.raises(InputError, match=message):
        load(gptq)


def test_floats_under_a_quantized_config_are_named(source, tmp_path):
    edit_json(linked_copy(source, tmp_path) / "config.json", quantization_config=GPTQ)
    with pytest.raises(InputError, match=r"lacks the tensor .*down_proj\.qweight"):
        load(tmp_path)


def test_shards_settings_and_the_generation_config_arrive_from_the_hubs_cache(gptq, tmp_path):
    expected, tensors = logits(load(gptq, dtype="bfloat16")), load_file(gptq / "model.safetensors")
    shard_shapes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_shapes.values()):
        save_file(
            {name: tensor for name, tensor in tensors.items() if shard_shapes[name] == shard}, gptq / shard
        )
    (gptq / "model.safetensors").unlink()
    (gptq / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_shapes}))
    (gptq / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    (snapshots := tmp_path / "cache/models--owner--name/snapshots").mkdir(parents=True)
    (snapshots / (revision := "a" * 40)).symlink_to(gptq)
    hub = {"cache_dir": tmp_path / "cache", "revision": revision, "local_files_only": True}
    model = load("owner/name", torch_dtype=torch.bfloat16, trust_remote_code=True, use_cache=False, **hub)
    assert torch.equal(logits(model), expected)
    assert (model.dtype, model.generation_config.top_k, model.config.use_cache) == (torch.bfloat16, 7, False)
    assert load(gptq, attn_implementation="eager").config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("family", "shape", "config"),
    [
        ("llama", {"tie_word_embeddings": True}, ACT_ORDER),
        ("llama", {}, ACT_ORDER | {"lm_head": True}),
        ("gemma2", {"head_dim": 32}, FP8),
        ("phi3", {"pad_token_id": 0, "eos_token_id": 1}, GPTQ),
        ("gpt_neox", {}, GPTQ),
    ],
)
def test_other_families(tmp_path, family, shape, config):
    write_checkpoint(tmp_path / "source", family, **EVEN_SHAPE | shape)
    floats = load_floats(build(tmp_path / "source", tmp_path / "built", config))
    model = load(tmp_path / "built")
    assert len(formats(model)) == len(dequantized(tmp_path / "built"))
    assert relative_error(logits(model), logits(floats)) < 0.05
    assert model.num_parameters() == floats.num_parameters()


def test_other_auto_classes(gptq):
    for kind, output in (("AutoModel", "last_hidden_state"), ("AutoModelForTokenClassification", "logits")):
        model, floats = (
            getattr(ours, kind).from_pretrained(gptq),
            getattr(transformers, kind).from_pretrained(gptq / "floats"),
        )
        if output == "logits":
            floats.score = model.score
        assert len(formats(model)) == 14
        assert relative_error(model(IDS)[output], floats(IDS)[output].float()) < 0.05


def test_experts_are_expanded_with_one_warning_and_not_saved(tmp_path):
    write_checkpoint(tmp_path / "source", "mixtral", **EVEN_SHAPE, num_local_experts=3)
    floats = load_floats(build(tmp_path / "source", folder := tmp_path / "built", FP8))
    with pytest.warns(UserWarning, match=r"fp8 experts as float32\. xpu_llm\.LLM") as said:
        model = load(folder)
    assert len(said) == 1
    assert relative_error(logits(model), logits(floats)) < 0.01
    with pytest.raises(InputError, match=r"experts.* is held in floats"):
        model.save_low_bit(tmp_path / "saved")
    edit_tensors(folder, without("model.layers.1.block_sparse_moe.experts.2."))
    with pytest.raises(InputError, match=r"lacks some .*layers\.1\.mlp\.experts"):
        load(folder)


def test_a_wider_format_is_said_once(source, tmp_path):
    build(source, tmp_path, GPTQ | {"bits": 8})
    with pytest.warns(UserWarning, match="asymmetric 8-bit gptq as float16") as said:
        model = load(tmp_path, dtype="float32")
    assert len(said) == 1
    assert_has_weights(model, dequantized(tmp_path))


def test_native_layers_take_reordered_columns_and_mixed_formats(source, tmp_path, monkeypatch):
    weights = build_mixed(source, tmp_path, ACT_ORDER)
    assert_has_weights(model := load(tmp_path, dtype="float32"), weights)
    monkeypatch.setattr(LowBitLinear, "forward", None)
    result = model.generate(IDS, max_new_tokens=6, **DETAILS)
    expected = logits(dequantized_model(source, weights), result.sequences)[:, 39:-1]
    assert relative_error(torch.stack(result.logits, dim=1), expected) < 0.05


def test_reordered_columns_pass_through_copies_state_dicts_and_gradients(source, gptq, tmp_path):
    floats = load_floats(build(source, tmp_path / "ordered", ACT_ORDER), dtype=torch.float32)
    model, other = load(tmp_path / "ordered", dtype="float32"), load(gptq, dtype="float32")
    assert relative_error(logits(copy.deepcopy(model).half()), logits(floats)) < 0.05
    with pytest.raises(RuntimeError, match=r"comes without .*weight_order"):
        copy.deepcopy(model).load_state_dict(other.state_dict())
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))
    other.load_state_dict(floats.state_dict())
    assert relative_error(other.get_submodule(UP).weight.clone(), floats.get_submodule(UP).weight) < 0.1
    x = torch.randn(3, 128, requires_grad=True)
    gradients = (torch.autograd.grad(m.get_submodule(UP)(x).sum(), x)[0] for m in (model, floats))
    assert relative_error(*gradients) < 0.01


@pytest.mark.parametrize("config", [GPTQ | {"group_size": -1}, FP8], ids=str)
def test_the_api_and_the_engine_open_what_is_saved(source, tmp_path, config):
    """With a scale a row, or blocks of 128, matrices of 128 and 192 columns are held in different groups."""
    floats = load_floats(build(source, tmp_path / "built", config), dtype=torch.float32)
    (model := load(tmp_path / "built", dtype="float32")).save_low_bit(saved := tmp_path / "saved")
    again = ours.AutoModelForCausalLM.load_low_bit(saved)
    for name in dequantized(tmp_path / "built"):
        assert torch.equal(again.get_submodule(name).weight.clone(), model.get_submodule(name).weight.clone())
    assert torch.equal(logits(again), logits(model))
    assert typical_error(saved, floats) < 0.06


def test_what_a_saved_folder_cannot_hold_is_refused(source, tmp_path):
    build(source, tmp_path / "ordered", ACT_ORDER)
    build_mixed(source, tmp_path / "mixed", GPTQ)
    for folder, reason in ((tmp_path / "ordered", "activation order"), (tmp_path / "mixed", "one format")):
        with pytest.raises(InputError, match=f"{reason}.*Keep the checkpoint"):
            load(folder).save_low_bit(tmp_path / "saved")
        assert not (tmp_path / "saved").exists()


def test_the_memory_check_counts_what_is_then_held(gptq, monkeypatch):
    model = load(gptq)
    held = sum(p.nbytes for p in model.parameters())
    held += sum(model.get_submodule(name).packed.storage.nbytes for name in formats(model))
    monkeypatch.setattr("xpu_llm.lowbit.fitting.available_memory_bytes", lambda: int(held / 0.9 * 1.02))
    load(gptq)
    monkeypatch.setattr("xpu_llm.lowbit.fitting.available_memory_bytes", lambda: int(held / 0.9 * 0.98))
    with pytest.raises(RefusedError, match="main memory offers"):
        load(gptq)


MOVE_TO_GPU = """
import sys, torch
from tests.support.lowbit import IDS, logits, relative_error
from xpu_llm.transformers import AutoModelForCausalLM
model, ids = AutoModelForCausalLM.from_pretrained(sys.argv[1], attn_implementation="eager"), IDS[:1, :5]
expected = logits(model, ids)
assert relative_error(logits(model.to("xpu"), ids.to("xpu")).cpu(), expected.float()) < 0.05
assert torch.equal(logits(model.to("cpu"), ids), expected)
"""


@pytest.mark.slow
def test_reordered_columns_move_to_a_stand_in_gpu_and_back(source, tmp_path):
    build_mixed(source, folder := tmp_path / "built", ACT_ORDER)
    env = StandIn(tmp_path, A770, kind="xpu").env
    subprocess.run([sys.executable, "-c", MOVE_TO_GPU, folder], env=env, cwd=REPOSITORY, check=True)


LOAD_WITHOUT_TOOLS = """
import sys
sys.modules.update(dict.fromkeys(["accelerate", "auto_round", "bitsandbytes", "compressed_tensors"]))
import transformers
from xpu_llm.transformers import AutoModelForCausalLM
def peak():
    return 1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
for folder in sys.argv[2:]:
    AutoModelForCausalLM.from_pretrained(folder)
before = peak()
AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
print(peak() - before)
"""


@pytest.mark.slow
def test_neither_the_float_model_nor_the_tools_are_needed(written, tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 8}
    write_checkpoint(tmp_path / "source", **shape)
    floats = build(tmp_path / "source", tmp_path / "built", GPTQ | {"group_size": 128})
    command = [sys.executable, "-c", LOAD_WITHOUT_TOOLS, tmp_path / "built", *written.values()]
    growth = int(subprocess.check_output(command).split()[-1])
    assert growth < 120 * MIB < (floats / "model.safetensors").stat().st_size / 2


@pytest.mark.slow
def test_a_real_model_has_the_tools_weights_and_answers(small_model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    names = ("gptq", "nf4 nested")
    for folder in write_many(small_model, {name: tmp_path / name for name in names}).values():
        model, weights = load(folder, dtype="float32"), dequantized(folder)
        assert_has_weights(model, weights)
        ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)
        assert "Paris" in tokenizer.decode(ids[0])
        assert relative_error(logits(model, ids), logits(dequantized_model(small_model, weights), ids)) < 0.1
