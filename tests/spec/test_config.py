import json

import pytest

from tests.support.checkpoints import ODD_SHAPE
from tests.support.plans import planned
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.reports import report

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **ODD_SHAPE}


@pytest.fixture
def read(tmp_path):
    def read(content=None, **changes):
        path = tmp_path / "config.json"
        path.write_bytes(json.dumps(CONFIG | changes).encode() if content is None else content)
        return read_model_spec(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(read, encoding):
    assert read(json.dumps(CONFIG, indent=2).replace("\n", "\r\n").encode(encoding)) == read()


def test_old_and_new_key_names_read_the_same(read):
    old = read(torch_dtype="float16", rope_theta=500, rope_scaling={"type": "linear", "factor": 2})
    new = read(dtype="float16", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})
    assert old == new != read()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "has no hidden_size"),
        ({"vocab_size": 0}, "vocab_size must be"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be"),
        ({"num_key_value_heads": 4}, "divisor"),
        ({"head_dim": 7}, "even head size"),
        ({"partial_rotary_factor": 0.25}, "leaves 3 of a head's 12"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor must be a list of 6"),
        (
            {"architectures": ["MistralForCausalLM"], "layer_types": ["chunked_attention"] * 2},
            "layer_types has 'chunked_attention' for layer 0",
        ),
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*LlamaForCausalLM, .*Qwen2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not supported"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"quantization_config": {"quant_method": "gptq"}}, "has no bits"),
        ({"content": b'{"a": '}, "not valid JSON"),
        ({"content": b"[]"}, "JSON object"),
        ({"content": b"version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
    ],
)
def test_a_config_that_cannot_run_says_why(read, changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)


def test_null_turns_off_what_a_family_has_by_default(read):
    absent, null = (
        read(architectures=["MistralForCausalLM"], **key) for key in ({}, {"sliding_window": None})
    )
    assert (absent.layers[0].mixer.window, null.layers[0].mixer.window) == (4096, None)


def test_a_nested_text_config_reads_the_same(read):
    nested = {"architectures": ["LlavaForConditionalGeneration"], "dtype": "float16", "text_config": CONFIG}
    assert read(json.dumps(nested).encode()) == read(dtype="float16")


@pytest.mark.parametrize(
    ("changes", "words", "gap"),
    [
        ({"hidden_act": "relu"}, "", "hidden_act relu"),
        ({"rope_scaling": {"type": "proportional"}}, "", "rope type proportional"),
        ({"use_bidirectional_attention": True}, "", "use_bidirectional_attention"),
        ({"output_gate_type": "sigmoid"}, "", "output_gate_type sigmoid"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "", "awq with version gemv"),
    ],
)
def test_what_plans_but_cannot_be_served_is_named(read, changes, words, gap):
    (found,) = report.gaps(planned(read(**changes), words))
    assert gap in found


def test_a_wrong_path_says_why(tmp_path):
    (tmp_path / "model.gguf").touch()
    for name, message in (
        ("missing", "does not exist"),
        ("model.gguf", "is a file"),
        ("", "has no config.json"),
    ):
        with pytest.raises(InputError, match=message):
            ModelSource(str(tmp_path / name)).require("config.json")
    (tmp_path / "model.gguf").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors"):
        ModelSource(str(tmp_path)).weight_files()
