"""GGUF files that the gguf package wrote, against its dequantized values in transformers' own model."""

import pytest
import torch
import transformers
from torch.nn.functional import linear

from tests.support.checkpoints import write_checkpoint
from tests.support.families import write_model
from tests.support.gguf_files import Type, convert, model_with, tokenizer_settings
from tests.support.lowbit import formats, logits, relative_error
from tests.support.quantized_checks import typical_error
from xpu_llm import InputError
from xpu_llm.lowbit.layers import LowBitLinear
from xpu_llm.transformers import AutoModelForCausalLM

load, from_gguf = AutoModelForCausalLM.from_pretrained, AutoModelForCausalLM.from_gguf

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
HYBRID = {
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 32,
}
TOKENS = ["<|im_end|>", "<|endoftext|>", "a", "b", "ab", *(f"t{index}" for index in range(296))]
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3, 3] + [1] * 299,
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 0,
    "tokenizer.chat_template": "{{ messages[0].content }}<|im_end|>",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("source"), tie_word_embeddings=True, **WIDE)
    return folder


@pytest.fixture
def write(source, tmp_path):
    def write(type_of):
        """The file, and transformers' model with its values."""
        tensors = convert(source, path := tmp_path / "model.gguf", type_of, TOKENIZER)
        return path, model_with(source, tensors, tmp_path / "floats")

    return write


def assert_same_weights(model, floats, tolerance):
    for name in formats(model):
        held, expected = (m.get_submodule(name).weight.clone() for m in (model, floats))
        assert relative_error(held, expected) < tolerance, name


def test_a_mix_of_k_types_with_its_tokenizer(write, tmp_path):
    path, floats = write(lambda name: Type.Q6_K if "attn_v" in name or "embd" in name else Type.Q4_K)
    model, tokenizer = from_gguf(path)
    assert model.lm_head.packed is model.model.embed_tokens.packed
    assert sorted(formats(model).values()) == ["Q4_K"] * 12 + ["Q6_K"] * 4
    assert_same_weights(model, floats, 1e-3)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "aba"}], return_tensors="pt")
    assert (prompt["input_ids"].tolist(), model.generation_config.eos_token_id) == ([[4, 2, 0]], [0, 1])
    result = model.generate(**prompt, max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    assert relative_error(torch.stack(result.logits, 1), logits(floats, result.sequences)[:, 2:-1]) < 0.1
    with pytest.raises(InputError, match="one format"):
        model.save_low_bit(tmp_path / "saved")


def test_k_types_are_saved_in_small_groups(write, tmp_path):
    path, floats = write(lambda name: Type.Q6_K if "embd" in name else Type.Q4_K)
    from_gguf(path)[0].save_low_bit(saved := tmp_path / "saved")
    assert_same_weights(AutoModelForCausalLM.load_low_bit(saved), floats, 0.007)


def test_other_super_blocks_are_not_saved(write, tmp_path):
    with pytest.raises(InputError, match="IQ3_S, which a saved model cannot have"):
        from_gguf(write(lambda name: Type.IQ3_S)[0])[0].save_low_bit(tmp_path / "other")


def test_plain_blocks_are_kept_however_the_file_is_named_and_saved(write, tmp_path):
    path, floats = write(lambda name: Type.Q8_0 if "embd" in name else Type.Q5_0)
    model, _ = from_gguf(str(path), cpu_embedding=True, optimize_model=False)
    assert_same_weights(model, floats, 1e-3)
    model.save_low_bit(saved := tmp_path / "saved")
    others = load(path), load(tmp_path, gguf_file=path.name), from_gguf(path, low_bit="sym_int5")[0]
    for other in (*others, AutoModelForCausalLM.load_low_bit(saved)):
        assert torch.equal(logits(other), logits(model))
    assert transformers.AutoTokenizer.from_pretrained(saved).encode("ab") == [4]
    assert typical_error(saved, floats) < 0.1
    with pytest.raises(InputError, match=r"already quantized \(Q5_0\).*nf4"):
        from_gguf(path, low_bit="nf4")


def test_an_embedding_that_the_server_would_not_read_is_not_saved(write, tmp_path):
    with pytest.raises(InputError, match="embed_tokens is sym_int4"):
        load(write(lambda name: Type.Q4_0)[0]).save_low_bit(tmp_path / "saved")


def test_a_file_of_floats_is_converted_as_its_checkpoint_would_be(source, write):
    path, floats = write(lambda name: Type.F32)
    assert torch.equal(logits(from_gguf(path)[0]), logits(load(source, load_in_4bit=True)))
    arguments = {"load_in_low_bit": "nf4", "mixed_precision": False, "modules_to_not_convert": ["k_proj"]}
    assert torch.equal(logits(load(path, **arguments)), logits(load(source, **arguments)))
    assert relative_error(logits(from_gguf(path, low_bit=None)[0]), logits(floats)) < 1e-5


@pytest.mark.filterwarnings("ignore:Held wider")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma2", {"query_pre_attn_scalar": 32}),
        ("qwen3_5_moe", HYBRID),
        pytest.param("qwen3_next", HYBRID, marks=pytest.mark.slow),
        pytest.param(
            "qwen3_moe", {"mlp_only_layers": [], "moe_intermediate_size": 32}, marks=pytest.mark.slow
        ),
        pytest.param("mixtral", {"sliding_window": None}, marks=pytest.mark.slow),
        pytest.param("phi3", {}, marks=pytest.mark.slow),
    ],
)
def test_other_families(tmp_path, monkeypatch, name, changes):
    write_model(tmp_path, name, **WIDE | changes)
    tensors = convert(tmp_path, path := tmp_path / "model.gguf", lambda name: Type.Q8_0)
    model, floats = load(path, dtype="float32"), model_with(tmp_path, tensors, tmp_path / "floats")
    assert len(formats(model)) > 8
    # Matmuls in floats, since a random hybrid magnifies the kernels' rounding of activations.
    monkeypatch.setattr(LowBitLinear, "forward", lambda self, x: linear(x, self.weight, self.bias))
    assert relative_error(logits(model), logits(floats)) < 1e-4


def test_what_is_no_gguf_file_is_named(source):
    with pytest.raises(InputError, match="is not a GGUF file"):
        from_gguf(source)
    with pytest.raises(InputError, match=r"absent\.gguf does not exist"):
        from_gguf(source / "absent.gguf")
    with pytest.raises(OSError, match=r"has no absent\.gguf"):
        load(source, gguf_file="absent.gguf")


def test_a_type_that_is_not_read_is_named_or_left_to_transformers(write, tmp_path):
    path, floats = write(lambda name: Type.TQ2_0 if "ffn_up" in name else Type.F32)
    with pytest.raises(InputError, match="TQ2_0"):
        load(path)
    with pytest.warns(UserWarning, match="TQ2_0.*transformers is left"):
        model = load(tmp_path, gguf_file=path.name)
    assert relative_error(logits(model), logits(floats)) < 1e-3


@pytest.mark.slow
def test_a_real_model_answers(small_model, tmp_path):
    def type_of(name):
        return Type.Q8_0 if "embd" in name else Type.Q4_0

    tensors = convert(small_model, path := tmp_path / "model.gguf", type_of, tokenizer_settings(small_model))
    model, tokenizer = from_gguf(path)
    assert_same_weights(model, model_with(small_model, tensors, tmp_path / "floats"), 1e-3)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=12)[0])
