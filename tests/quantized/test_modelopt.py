"""ModelOpt's checkpoints, built as its source (0.49) describes them."""

import json

import pytest
import torch

from tests.ranks.test_split_models import logprobs, requests
from tests.support.built_checkpoints import edit_tensors
from tests.support.checkpoints import edit_json
from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from tests.support.plans import planned
from tests.support.quantized import dequantized_model
from tests.support.quantized_checks import assert_holds, typical_error
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.errors import InputError
from xpu_llm.base.run import ParallelConfig
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.memory.buffer import Kind

LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "vocab_size": 320}
DOWN = "model.layers.0.mlp.down_proj"
WHOLE = {"quant_algo": "NVFP4", "group_size": 16}


def nvfp4(weight):
    groups, whole = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / 6 / whole).to(torch.float8_e4m3fn)
    factors = (scales.float() * whole)[..., None]
    codes = ((groups / factors)[..., None] - LEVELS).abs().argmin(-1)
    pairs = codes.flatten(1).to(torch.uint8)
    stored = {"weight": pairs[:, ::2] | pairs[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": whole}
    return stored, (LEVELS[codes] * factors).flatten(1)


def fp8(weight):
    codes = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def write(folder, encoder_of):
    """Returns each quantized module's weights."""
    write_model(folder / "source", "llama", **SHAPE)
    write_model(folder, "llama", **SHAPE)
    weights = {}

    def encode(tensors):
        for module in [name.removesuffix(".weight") for name in tensors if "proj" in name or "head" in name]:
            if encoder := encoder_of(module):
                stored, weights[module] = encoder(tensors[f"{module}.weight"])
                stored["input_scale"] = torch.tensor(0.1)
                tensors |= {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()}

    edit_tensors(folder, encode)
    return weights


@pytest.fixture
def weights(tmp_path):
    weights = write(tmp_path, lambda module: None if "1.self_attn" in module or "head" in module else nvfp4)
    described = WHOLE | {"quant_method": "modelopt", "ignore": ["lm_head", "model.layers.1.self_attn*"]}
    edit_json(tmp_path / "config.json", quantization_config=described)
    return weights


def test_nvfp4_keeps_its_values_also_on_two_ranks(tmp_path, weights):
    assert_holds(tmp_path, weights)
    assert typical_error(tmp_path, dequantized_model(tmp_path / "source", weights), "reference") < 0.01
    engines = (
        make_engine(tmp_path, None, "reference"),
        make_split_engine(tmp_path, ParallelConfig(2), None, "reference", "float32"),
    )
    alone, split = (logprobs(run_requests(engine, requests(reply=0))) for engine in engines)
    assert (alone - split).abs().max() < 1e-3


def test_an_older_checkpoint_has_a_file_of_its_own_and_keeps_its_size(tmp_path):
    weights = write(tmp_path, lambda module: None if "head" in module else nvfp4)
    described = {"quantization": WHOLE | {"kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(described))
    assert_holds(tmp_path, weights)
    plan = planned(read_model_spec(tmp_path / "config.json"), "--device cpu --max-model-len 64")
    assert plan.device.by_kind[Kind.WEIGHTS] < 1.015 * (tmp_path / "model.safetensors").stat().st_size


def test_mixed_precision(tmp_path):
    weights = write(tmp_path, lambda module: fp8 if "attn" in module else None if module == DOWN else nvfp4)
    layers = {name: {"quant_algo": "FP8" if "attn" in name else "W4A16_NVFP4"} for name in weights}
    described = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(tmp_path / "config.json", quantization_config=described)
    assert_holds(tmp_path, weights)


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        ("weight_scale_2", torch.tensor(torch.nan), "weight_scale_2 .* NaN"),
        ("weight_scale", torch.full((256, 32), torch.nan).to(torch.float8_e4m3fn), "NaN"),
        ("weight_scale", torch.ones(256, 16).to(torch.float8_e4m3fn), r"implies F8_E4M3 \[256, 32\]"),
        ("pre_quant_scale", torch.ones(512), "scales the inputs"),
    ],
)
def test_what_would_be_read_wrongly_is_named(tmp_path, weights, suffix, value, message):
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{DOWN}.{suffix}": value}))
    with pytest.raises(InputError, match=message):
        make_engine(tmp_path, None)
