"""`BitsAndBytesConfig`, against bitsandbytes itself."""

import pytest
import torch
import transformers
from transformers import BitsAndBytesConfig

from tests.support.checkpoints import write_checkpoint
from tests.support.lowbit import formats, logits, relative_error
from tests.support.quantized import EVEN_SHAPE
from xpu_llm import InputError, optimize_model
from xpu_llm.transformers import AutoModelForCausalLM

load = AutoModelForCausalLM.from_pretrained
load_theirs = transformers.AutoModelForCausalLM.from_pretrained
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("source"), dtype=torch.float16, **EVEN_SHAPE)
    return folder


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        (NF4, "nf4"),
        ({"load_in_4bit": True}, "fp4"),
        (NF4 | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "k_proj"]}, "nf4"),
        (NF4 | {"llm_int8_skip_modules": ["model.layers.0", r"model\.layers\.\d\.mlp", "self_attn"]}, "nf4"),
        ({"load_in_8bit": True}, "sym_int8"),
    ],
)
def test_the_same_layers_are_quantized_at_least_as_finely(source, settings, format):
    import bitsandbytes as bnb  # slow

    model, floats = load(source, quantization_config=BitsAndBytesConfig(**settings)), load_theirs(source)
    theirs = load_theirs(source, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu")
    kinds = bnb.nn.Linear4bit | bnb.nn.Linear8bitLt
    weights = {name: module.weight for name, module in theirs.named_modules() if isinstance(module, kinds)}
    assert formats(model) == {name: "sym_int8" if name == "lm_head" else format for name in weights}
    for name, weight in weights.items():
        if format == "sym_int8":
            rounded = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            rounded = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        exact, held = floats.get_submodule(name).weight.float(), model.get_submodule(name).weight.clone()
        assert relative_error(held, exact) < 1.01 * relative_error(rounded, exact)


@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("gpt2", 8)])
def test_a_checkpoint_that_bitsandbytes_wrote_keeps_its_values(tmp_path, family, layers):
    import bitsandbytes as bnb  # slow

    write_checkpoint(source := tmp_path / "source", family, **EVEN_SHAPE)
    theirs = load_theirs(source, quantization_config=BitsAndBytesConfig(**NF4), device_map="cpu")
    theirs.save_pretrained(tmp_path)
    # That config's type is fp4 only by default.
    model = load(tmp_path, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    assert list(formats(model).values()) == ["nf4"] * layers
    for name in formats(model):
        weight = theirs.get_submodule(name).weight
        expected = bnb.functional.dequantize_4bit(weight.data, weight.quant_state).float()
        assert relative_error(model.get_submodule(name).packed.dequantize(), expected) < 1e-3
    assert relative_error(logits(model), logits(theirs)) < 0.05


@pytest.mark.parametrize(
    ("settings", "arguments", "dtype"),
    [
        ({}, {}, torch.float16),
        ({"bnb_4bit_compute_dtype": torch.bfloat16}, {}, torch.bfloat16),
        ({"bnb_4bit_compute_dtype": torch.bfloat16}, {"torch_dtype": torch.float32}, torch.float32),
    ],
)
def test_the_compute_dtype_yields_to_torch_dtype(source, settings, arguments, dtype):
    for config in (BitsAndBytesConfig(**NF4, **settings), NF4 | settings):
        assert load(source, quantization_config=config, load_in_4bit=True, **arguments).dtype == dtype


def test_load_in_8bit_means_sym_int8(source):
    assert set(formats(load(source, load_in_8bit=True)).values()) == {"sym_int8"}


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (NF4, {"load_in_low_bit": "fp4"}, "asks for nf4, and load_in_low_bit for fp4"),
        (NF4, {"load_in_8bit": True}, "asks for 4 bits"),
        (NF4 | {"bnb_4bit_quant_type": "nf5"}, {}, "bnb_4bit_quant_type must be"),
        (NF4 | {"llm_int8_skip_modules": ["("]}, {}, "llm_int8_skip_modules must be"),
        (BitsAndBytesConfig(), {}, "one of load_in_4bit and load_in_8bit"),
        (transformers.GPTQConfig(bits=4), {}, "asks for gptq.*no such checkpoint"),
        ("nf4", {}, "must be a config"),
    ],
)
def test_what_cannot_be_followed_is_named(source, config, arguments, message):
    with pytest.raises(InputError, match=message):
        load(source, quantization_config=config, **arguments)


def test_optimize_model_takes_no_config(source):
    with pytest.raises(InputError, match="quantization_config is not supported"):
        optimize_model(load_theirs(source), quantization_config=NF4)
