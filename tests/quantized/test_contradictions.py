"""A checkpoint that is not what its config says, or not supported, is refused by name."""

import re
import shutil

import pytest
import torch

from tests.support.built_checkpoints import build, edit_tensors
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.engines import make_engine
from tests.support.families import write_model
from tests.support.plans import SHAPES, planned, spec_of
from tests.support.quantized import EVEN_SHAPE, write_quantized
from tests.support.servers import failed_start
from xpu_llm.base.errors import InputError
from xpu_llm.reports import report

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
Q = "model.layers.0.self_attn.q_proj"


def compressed(format="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": True} | weights}
    groups = {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "format": format} | groups


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("source"), **EVEN_SHAPE)
    return folder


@pytest.mark.parametrize(
    ("real", "claimed", "words"),
    [
        (GPTQ, None, f"{Q}.qweight in"),
        (GPTQ, GPTQ | {"bits": 8}, f"{Q}.qweight in"),
        (GPTQ, GPTQ | {"group_size": 64}, f"{Q}.scales in"),
        (GPTQ, {"quant_method": "awq", "group_size": 32}, f"{Q}.qweight in"),
        (GPTQ | {"sym": False}, GPTQ, "qzeros in .* Its sym is wrong"),
        (GPTQ | {"desc_act": True}, GPTQ, f"{Q}.g_idx in .* sets no desc_act"),
        (GPTQ, GPTQ | {"dynamic": {"-:.*down_proj": {}}}, "down_proj.qweight in .* implies floats"),
        (GPTQ, GPTQ | {"lm_head": True}, "lacks the tensor lm_head.qweight"),
        (GPTQ, FP8, f"lacks the tensor {Q}.weight,"),
        (FP8, None, f"{Q}.weight in .* is F8_E4M3"),
        (FP8, FP8 | {"fmt": "e5m2"}, "implies F8_E5M2"),
        (FP8, FP8 | {"weight_block_size": [64, 64]}, f"{Q}.weight_scale_inv in"),
        (FP8, {"quant_method": "fp8"}, "gate_proj.weight_scale_inv in"),
        (compressed(symmetric=False), compressed(), "weight_zero_point in .* has a zero point"),
        (compressed(), compressed(symmetric=False), f"lacks the tensor {Q}.weight_zero_point"),
        (compressed(actorder="group"), compressed(actorder="weight"), "weight_g_idx in .* reorders"),
        (None, GPTQ, f"lacks the tensor {Q}.qweight"),
        (None, FP8, f"{Q}.weight in .* is F32"),
        (None, {"load_in_4bit": True}, "lacks the tensor .*bitsandbytes__fp4"),
    ],
)
def test_a_config_that_does_not_describe_its_tensors(source, tmp_path, real, claimed, words):
    build(source, tmp_path, real) if real else shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", quantization_config=claimed)
    with pytest.raises(InputError, match=words):
        make_engine(tmp_path, None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(f"{Q}.scales"), f"lacks the tensor {Q}.scales"),
        (lambda tensors: tensors.pop(f"{Q}.g_idx"), f"lacks the tensor {Q}.g_idx"),
        (lambda tensors: tensors[f"{Q}.g_idx"].fill_(1), "does not put 32 columns in each group"),
        (lambda tensors: tensors[f"{Q}.scales"][1, 5].fill_(torch.nan), f"{Q} has scales that are NaN"),
    ],
)
def test_damaged_tensors(source, tmp_path, change, words):
    build(source, tmp_path, GPTQ | {"desc_act": True})
    edit_tensors(tmp_path, change)
    with pytest.raises(InputError, match=words):
        make_engine(tmp_path, None)


def test_experts_that_differ(tmp_path):
    write_model(tmp_path / "source", "mixtral", **EVEN_SHAPE)
    build(tmp_path / "source", tmp_path, GPTQ)
    edit_json(
        tmp_path / "config.json", quantization_config=GPTQ | {"dynamic": {r".*experts\.2\.": {"sym": False}}}
    )
    with pytest.raises(InputError, match=r"experts\.2\.w1 is .* unlike the first expert"):
        make_engine(tmp_path, None)


@pytest.mark.slow
def test_bitsandbytes_tensors_that_differ(source, tmp_path):
    folder = write_quantized("nf4 nested", source, tmp_path)
    edit_tensors(folder, lambda tensors: tensors[f"{Q}.weight.quant_map"].neg_())
    with pytest.raises(InputError, match=r"quant_map in .* does not have the levels of nf4"):
        make_engine(folder, None)
    edit_json(
        folder / "config.json", quantization_config={"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}
    )
    with pytest.raises(InputError, match=r"lacks the tensor .*bitsandbytes__fp4"):
        make_engine(folder, None)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype int16"),
        ({"quant_method": "awq", "version": "GEMV"}, "version gemv"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "data_type mx_fp"),
        ({"quant_method": "auto-round", "bits": 4, "rotation_config": {"a": 1}}, "rotation_config"),
        (compressed("nvfp4-pack-quantized", type="float", group_size=64), "4 bits in groups of 64"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unsupported_variant_is_planned_and_named(config, words):
    plan = planned(spec_of(SHAPES["Qwen3-0.6B"] | {"quantization_config": config}), "--device h200")
    assert any(words in gap for gap in report.gaps(plan))


@pytest.mark.parametrize(
    ("config", "flags", "is_accepted"),
    [
        (GPTQ, "--quantization GPTQ_Marlin", True),
        (GPTQ, "--quantization gptq --load-in-low-bit asym_int4", True),
        (GPTQ, "--quantization sym_int4", False),
        (GPTQ, "--quantization fp8", False),
        (GPTQ | {"bits": 8}, "--load-in-low-bit asym_int4", False),
        (FP8, "--quantization fp8", True),
        (compressed("float-quantized", type="float", num_bits=8), "--quantization fp8", True),
        (compressed(), "--quantization fp8", False),
        ({"quant_method": "auto-round", "bits": 4}, "--quantization gptq", True),
        ({"quant_method": "auto-round", "bits": 4}, "--quantization awq", False),
    ],
)
def test_flags_must_agree_with_the_checkpoint(config, flags, is_accepted):
    model = spec_of(SHAPES["Qwen3-0.6B"] | {"quantization_config": config})
    if is_accepted:
        assert planned(model, f"--device h200 {flags}").precision.name == config["quant_method"]
    else:
        with pytest.raises(InputError, match=r"contradicts|already quantized"):
            planned(model, f"--device h200 {flags}")


def test_serve_exits_with_2(source, small_model, tmp_path):
    build(source, tmp_path, GPTQ | {"sym": False})
    for config, words in ((GPTQ, r"\.qzeros in"), (GPTQ | {"checkpoint_format": "marlin"}, "marlin")):
        edit_json(tmp_path / "config.json", quantization_config=config)
        status, message = failed_start(tmp_path, "--tokenizer", small_model)
        assert status == 2
        assert re.search(words, message)
