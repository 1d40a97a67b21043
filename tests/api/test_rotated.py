"""The rotated formats in the Python API, whose statistics come from running the model itself."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from tests.models.test_rotated import REQUEST
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from tests.support.gguf_files import convert, engine_for
from tests.support.lowbit import formats, logits, relative_error
from tests.support.oracle import logprobs
from xpu_llm import optimize_model
from xpu_llm.base.errors import InputError
from xpu_llm.transformers import AutoModelForCausalLM

SAMPLES = Path(__file__).parent / "data"
load = AutoModelForCausalLM.from_pretrained


def engine_error(folder, model):
    ours, theirs, _ = logprobs(model, REQUEST, run_requests(make_engine(folder, None), [REQUEST])[0])
    return float((ours - theirs).abs().mean())


def test_a_real_model_loses_far_less_than_in_sym_int4(small_model):
    text = (Path(__file__).parents[2] / "scripts/quality_texts/chat.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(small_model)(text, return_tensors="pt").input_ids[
        :, :256
    ]
    exact, rot4, sym_int4 = (
        logits(load(small_model, load_in_low_bit=name, torch_dtype=torch.float32), ids).log_softmax(2)
        for name in (None, "rot4", "sym_int4")
    )
    assert (exact.exp() * (exact - rot4)).sum() < 0.55 * (exact.exp() * (exact - sym_int4)).sum()


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3_5", "gemma4"])
@pytest.mark.parametrize("arguments", [{}, {"mixed_precision": False, "group_size": 64}], ids=str)
def test_the_server_opens_what_it_saves(tmp_path, name, arguments):
    write_model(tmp_path, name)
    model = load(tmp_path, load_in_low_bit="rot5", **arguments)
    model.save_low_bit(saved := tmp_path / "saved")
    assert json.loads((saved / "config.json").read_text())["quantization_config"]["format_version"] == 2
    floats = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert engine_error(saved, model) < 0.6 * engine_error(saved, floats)


def test_a_gguf_file_of_floats_is_rotated_by_both(tmp_path):
    floats = write_checkpoint(tmp_path, "llama")
    convert(tmp_path, path := tmp_path / "floats.gguf")
    rot6, sym_int4 = (load(path, load_in_low_bit=name) for name in ("rot6", "sym_int4"))
    assert rot6.model.layers[1].mlp.down_proj.packed.column_scales.abs().std() > 0
    assert relative_error(logits(rot6), logits(floats)) < relative_error(logits(sym_int4), logits(floats)) / 2
    from_file, from_folder = engine_for(path, low_bit="rot6"), make_engine(tmp_path, "rot6")
    assert run_requests(from_file, [REQUEST]) == run_requests(from_folder, [REQUEST])


def test_it_opens_what_the_server_saves(tmp_path):
    floats = write_checkpoint(tmp_path, "qwen2")
    make_engine(tmp_path, "rot4", save_path=tmp_path / "saved")
    model = AutoModelForCausalLM.load_low_bit(tmp_path / "saved")
    assert engine_error(tmp_path / "saved", model) < 0.25 * engine_error(tmp_path / "saved", floats)


def test_the_second_format_version_still_opens():
    """The sample has matrices in each rotated format. It and its logits must never be written again."""
    model = AutoModelForCausalLM.load_low_bit(SAMPLES / "saved-v2")
    expected = load_file(SAMPLES / "saved-v2-expected.safetensors")
    assert set(formats(model).values()) == {"rot3", "rot4", "rot5", "rot6", "sym_int8"}
    for name in formats(model):
        torch.testing.assert_close(model.get_submodule(name).weight[:2].clone(), expected[name])
    assert relative_error(logits(model, expected["ids"]), expected["logits"]) < 0.05
    assert engine_error(SAMPLES / "saved-v2", model) < 0.1


def test_a_mixed_model_is_saved_again_for_the_server(tmp_path):
    AutoModelForCausalLM.load_low_bit(SAMPLES / "saved-v2").save_low_bit(tmp_path)
    before, after = (run_requests(make_engine(f, None), [REQUEST]) for f in (SAMPLES / "saved-v2", tmp_path))
    assert before == after


def test_a_state_dict_carries_the_column_scales(tmp_path):
    write_checkpoint(tmp_path, "llama")
    floats = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    one = load(tmp_path, load_in_low_bit="rot6")
    floats.model.norm.weight.data.neg_()
    floats.model.layers[0].input_layernorm.weight.data[::3] *= 9
    other = optimize_model(floats, "rot6")
    other.load_state_dict(state := one.state_dict())
    assert torch.equal(logits(other), logits(one))
    with pytest.raises(RuntimeError, match="weight_column_scales does not suit"):
        other.load_state_dict({key: value for key, value in state.items() if "column_scales" not in key})
    other.load_state_dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict())
    assert relative_error(logits(other), logits(one)) < 0.3


@pytest.mark.parametrize(
    "model",
    [
        lambda: transformers.BertForMaskedLM(
            transformers.BertConfig(
                vocab_size=99,
                hidden_size=64,
                num_hidden_layers=1,
                num_attention_heads=2,
                intermediate_size=96,
            )
        ),
        lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=99, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=2)
        ),
        lambda: transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=99, n_positions=64, n_embd=64, n_layer=1, n_head=2)
        ),
    ],
    ids=["bert", "t5", "gpt2"],
)
def test_other_kinds_of_model_get_statistics_and_stay_in_their_mode(model):
    low_bit = optimize_model(model().train(), "rot4")
    rotated = [low_bit.get_submodule(name) for name, format in formats(low_bit).items() if format == "rot4"]
    assert rotated
    assert all(layer.packed.column_scales.abs().std() > 0 for layer in rotated)
    assert all(module.training for module in low_bit.modules())


def test_a_model_that_reads_no_text_is_rounded_with_a_warning():
    model, x = nn.Sequential(nn.Linear(100, 64), nn.Linear(64, 30)), torch.randn(5, 100)
    exact = model(x)
    with pytest.warns(UserWarning, match="No text reaches 100%"):
        assert relative_error(optimize_model(model, "rot6")(x), exact) < 0.06


def test_auto_is_left_to_the_server():
    with pytest.raises(InputError, match=re.escape("only the server and xpu_llm.LLM")):
        optimize_model(nn.Linear(4, 4), "auto")
