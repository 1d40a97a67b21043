import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.built_checkpoints import build
from tests.support.candidates import PRESENT_GPU
from tests.support.engines import make_engine
from tests.support.families import write_model
from tests.support.plans import SHAPES, planned
from tests.support.quantized import dequantized
from tests.support.quantized_checks import assert_holds, typical_error
from tests.support.servers import serving
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.memory.buffer import Kind
from xpu_llm.reports import report
from xpu_llm.spec.weights import model_weights

MIXTRAL_GPTQ = SHAPES["Mixtral-8x7B-Instruct-v0.1-GPTQ"]["quantization_config"]
QWEN3_FP8 = SHAPES["Qwen3-235B-A22B-FP8"]["quantization_config"]
DEVSTRAL_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
ORDERED = GPTQ | {"desc_act": True}
# Blocks of 128 end within these, and the last group of 64 is short.
WIDTHS = {
    "hidden_size": 160,
    "intermediate_size": 288,
    "num_attention_heads": 4,
    "head_dim": 48,
    "vocab_size": 304,
}
EXPERT_WIDTHS = {"moe_intermediate_size": 160, "shared_expert_intermediate_size": 64}
STATE_WIDTHS = {"linear_key_head_dim": 16, "linear_value_head_dim": 24}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


# The family, the config, and whether the weights are widened.
VARIANTS = {
    "Mixtral's GPTQ": ("mixtral", MIXTRAL_GPTQ, False),
    "Qwen3's FP8": ("qwen3_moe", QWEN3_FP8, False),
    "first zero points": ("llama", GPTQ, False),
    "second zero points": ("llama", GPTQ | {"checkpoint_format": "gptq_v2"}, False),
    "8 bits with zero points": ("llama", GPTQ | {"bits": 8}, True),
    "desc_act": ("qwen2", ORDERED, False),
    "desc_act with a short group": ("llama", ORDERED | {"group_size": 64, "sym": True}, False),
    "desc_act in 8 bits": ("qwen3", ORDERED | {"bits": 8, "sym": True}, False),
    "desc_act and static groups": ("llama", ORDERED | {"static_groups": True}, False),
    "desc_act in fused modules": ("phi3", ORDERED, False),
    "desc_act in a hybrid": ("qwen3_next", ORDERED, True),
    "desc_act in experts": ("qwen2_moe", ORDERED, True),
    "desc_act in the head": ("llama", ORDERED | {"lm_head": True}, True),
    "a quantized head": ("llama", GPTQ | {"lm_head": True}, False),
    "groups of 16": ("llama", GPTQ | {"group_size": 16}, True),
    "groups of 96": ("llama", GPTQ | {"group_size": 96}, False),
    "groups of 256": ("gemma3", GPTQ | {"group_size": 256}, False),
    "per-layer inputs": ("gemma4", GPTQ, False),
    "beside a vision tower": ("qwen3_5 with vision", GPTQ, False),
    "actorder": ("llama", compressed(symmetric=True, actorder="group"), False),
    "unpacked zero points": ("llama", compressed(symmetric=False), False),
    "fp8 by tensor": ("qwen2", {"quant_method": "fp8", "activation_scheme": "static"}, False),
    "Devstral's FP8": ("ministral3", DEVSTRAL_FP8, False),
    "fp8 in latent attention": ("deepseek_v3", QWEN3_FP8, False),
    "fp8 by row": ("llama", {"quant_method": "fbgemm_fp8"}, False),
    "fp8 e5m2": ("llama", QWEN3_FP8 | {"fmt": "e5m2"}, False),
}


def built(folder, name):
    family, config, _ = VARIANTS[name]
    others = STATE_WIDTHS | EXPERT_WIDTHS if "qwen3_" in family or "moe" in family else {}
    if family == "qwen3_moe":
        others = {"moe_intermediate_size": 160}
    if family == "deepseek_v3":  # its head_dim is the rotary width
        others = {"head_dim": 8, "qk_rope_head_dim": 8}
    if family == "gemma4":
        others = {"hidden_size_per_layer_input": 32}
    write_model(folder / "source", family, **WIDTHS | others)
    floats = build(folder / "source", folder / "quantized", config)
    kind = (
        transformers.AutoModelForImageTextToText if "vision" in family else transformers.AutoModelForCausalLM
    )
    return folder / "quantized", kind.from_pretrained(
        floats, dtype=torch.float32, experts_implementation="eager"
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_weights_results_and_plan(tmp_path, name):
    folder, model = built(tmp_path, name)
    assert_holds(folder, dequantized(folder))
    is_widened, is_fp8 = VARIANTS[name][2], "fp8" in name.lower()
    assert typical_error(folder, model, "reference") < (0.06 if is_widened else 0.01 if is_fp8 else 1e-3)
    # The CPU rounds activations to 8 bits, to which some random models are far more sensitive than others.
    assert typical_error(folder, model, "cpu") < 2 * typical_error(
        folder / "floats", model, "cpu", "sym_int8"
    )
    plan = planned(spec := read_model_spec(folder / "config.json"), "--device cpu --max-model-len 64")
    assert sum("held wider" in line for line in report.choices(plan)) == is_widened
    tensors, weights = make_engine(folder, None)._runner.decoder.tensors, model_weights(spec, plan.precision)
    names = (name for weight in weights for name in (weight.buffer_name, weight.order_name))
    assert sum(tensors[name].nbytes for name in names if name in tensors) == plan.device.by_kind[Kind.WEIGHTS]


@pytest.mark.parametrize(
    "name", ["desc_act", *(pytest.param(name, marks=pytest.mark.slow) for name in list(VARIANTS)[:2])]
)
def test_through_the_gpu_kernels(tmp_path, name):
    assert typical_error(*built(tmp_path, name), PRESENT_GPU or "triton") < 0.01


def test_auto_round_reads_our_built_activation_order_alike(tmp_path):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    folder, _ = built(tmp_path, "desc_act with a short group")
    module, tensors = "model.layers.0.mlp.down_proj", load_file(folder / "model.safetensors")
    layer = QuantLinear(4, 64, 288, 160, bias=False)
    layer.qweight, layer.qzeros, layer.g_idx = (
        tensors[f"{module}.{n}"] for n in ("qweight", "qzeros", "g_idx")
    )
    layer.scales = tensors[f"{module}.scales"].float()
    assert torch.equal(layer(torch.eye(288)).T, dequantized(folder)[module])


def test_transformers_reads_our_built_fp8_alike(tmp_path):
    write_model(
        tmp_path / "source",
        "qwen3",
        hidden_size=256,
        intermediate_size=384,
        num_attention_heads=8,
        head_dim=64,
    )
    build(tmp_path / "source", tmp_path, QWEN3_FP8)
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, dtype=torch.float32
    )
    for module, weight in dequantized(tmp_path).items():
        torch.testing.assert_close(model.get_submodule(module).weight.float(), weight)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("Mixtral's GPTQ", "--quantization gptq --dtype half --enforce-eager"),
        pytest.param(
            "Qwen3's FP8", "--load-format=safetensors --seed=0 --async_scheduling", marks=pytest.mark.slow
        ),
    ],
)
def test_the_reports_models_are_served(tmp_path, small_model, name, flags):
    folder, model = built(tmp_path, name)
    prompt = list(range(5, 45))
    with serving(folder, "--tokenizer", small_model, "--max-model-len", 64, *flags.split()) as server:
        body = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0}
        ours = json.loads(server.http.post("/v1/completions", json=body).text)["choices"][0]["logprobs"]
    with torch.no_grad():
        theirs = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)[range(39), prompt[1:]]
    assert (torch.tensor(ours["token_logprobs"][1:40]) - theirs).abs().median() < 0.06
