import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.models.test_against_transformers import logprobs
from tests.support import slow
from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from tests.support.gguf_files import Type, convert, engine_for, model_with
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.run import ParallelConfig
from xpu_llm.checkpoint.gguf.config import gguf_config, read_gguf_spec
from xpu_llm.checkpoint.gguf.reader import GgufCheckpoint
from xpu_llm.checkpoint.stored_layout import conversions
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.quant.gguf.types import TYPES

# Each with the changes that leave only what a file can say.
CASES = {
    "llama with biases": {},
    "llama3 rope": {"tie_word_embeddings": True},
    "linear rope": {},
    "mixtral": {"sliding_window": None},
    "qwen2 with yarn": {},
    "qwen2_moe": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_next": {},
    "qwen3_5": {"linear_num_value_heads": 6},
    "qwen3_5_moe": {},
    "phi3": {},
    "phi4 with longrope": {},
    "gemma": {},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32, "num_hidden_layers": 7, "layer_types": None},
}
# The settings that llama.cpp's converter (in llama-cpp-python 0.3.38) writes for these models.
CONVERTED = json.loads((Path(__file__).parent / "data/converted.json").read_text())
# Rows of whole K blocks.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
WIDE_EXPERTS = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "num_experts": 3}
WIDE_STATE = {"linear_num_value_heads": 8, "linear_value_head_dim": 32}
WIDE_CASES = {
    "llama": {},
    "qwen3_next": WIDE_EXPERTS | WIDE_STATE,
    "qwen3_5_moe": WIDE_EXPERTS | WIDE_STATE,
}
JOB = EngineRequest(random.Random(0).choices(range(301), k=70), 3, top_logprobs=1, scores_prompt=True)


def differences(model, engine):
    ours, theirs, _ = logprobs(model, JOB, run_requests(engine, [JOB])[0])
    return (ours - theirs).abs()


@pytest.mark.parametrize("name", CASES)
def test_a_float_file_and_its_config_equal_transformers(tmp_path, name):
    model, path = write_model(tmp_path, name, **CASES[name]), tmp_path / "model.gguf"
    convert(tmp_path, path)
    assert differences(model, engine_for(path)).max() < 1e-3

    config = transformers.AutoConfig.for_model(**gguf_config(path))
    again = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    again.load_state_dict(model.state_dict())
    with torch.no_grad():
        prompt = torch.tensor([JOB.prompt])
        assert_close(again.eval()(prompt).logits, model(prompt).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_float_file_with_the_converters_settings_equals_transformers(tmp_path, name):
    model, path = write_model(tmp_path, name, **CONVERTED[name]["changes"]), tmp_path / "model.gguf"
    convert(tmp_path, path, header=CONVERTED[name])
    assert differences(model, engine_for(path)).max() < 1e-3


def test_an_older_file_has_the_latents_matrices_in_one(tmp_path):
    def join(tensors):
        for layer in (0, 1):
            keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight")[0] for part in "kv")
            tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate(
                [keys.swapaxes(1, 2), values], 1
            ).reshape(-1, 36)

    model, header = write_model(tmp_path, "deepseek_v3"), CONVERTED["deepseek_v3"]
    settings = {key.removesuffix("_mla"): value for key, value in header["settings"].items()}
    convert(tmp_path, path := tmp_path / "model.gguf", edit=join, header=header | {"settings": settings})
    assert differences(model, engine_for(path)).max() < 1e-3


def mixed_file(folder, name):
    """Every type in turn. An expert's gate and up have the same, as in published files."""
    write_model(folder, name, **WIDE | WIDE_CASES[name])
    types, chosen = itertools.cycle(Type[type.name] for type in reversed(TYPES.values())), {}
    weights = convert(
        folder,
        path := folder / "model.gguf",
        lambda name: chosen.setdefault(name.replace("up_exps", "gate_exps"), next(types)),
    )
    return path, weights


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_a_file_of_mixed_types_equals_transformers_on_the_same_weights(tmp_path, name):
    path, weights = mixed_file(tmp_path, name)
    checkpoint, spec = GgufCheckpoint(path), read_gguf_spec(path)
    for key, truth in weights.items():
        first = len(truth) // 3  # within a head
        stored = checkpoint.find(key.replace("language_model.", ""), tuple(truth.shape))
        assert_close(stored.read(slice(first, len(truth))).view(truth[first:].shape), truth[first:])
    model = model_with(tmp_path, weights, tmp_path / "same")
    assert differences(model, engine_for(path, "reference", dtype="float32")).median() < 1e-3
    assert not conversions(spec, spec.layers)


@pytest.mark.parametrize("backend", ["cpu", *slow("opencl", "triton")])
def test_a_file_of_mixed_types_runs_on_the_kernels(tmp_path, backend):
    path, weights = mixed_file(tmp_path, "llama")
    model = model_with(tmp_path, weights, tmp_path / "same")
    engine = make_engine(path, None, backend, dtype="float32")
    assert differences(model, engine).median() < 0.1  # 8-bit activations


@pytest.mark.parametrize("name", ["llama", *slow("qwen3_5_moe")])
def test_ranks_keep_the_values_or_say_that_they_do_not(tmp_path, name):
    write_model(tmp_path, name, **WIDE | WIDE_CASES[name] | {"intermediate_size": 768})
    weights = convert(
        tmp_path, path := tmp_path / "model.gguf", lambda name: Type.IQ3_S if "ffn" in name else Type.Q4_K
    )
    engine = make_split_engine(path, ParallelConfig(2), None, "reference", "float32")
    assert differences(model_with(tmp_path, weights, tmp_path / "same"), engine).median() < (
        0.01 if name == "llama" else 0.3
    )
    shard = engine._runner.runners[1].decoder.shard
    assert "Q4_K cut within a group as asym_int4" in conversions(shard.model, shard.layers.values())


def test_merged_tensors_and_drafting_layers_change_nothing(tmp_path):
    def merge(tensors):
        for merged, parts, axis in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate"), 0),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 0),
            ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
        ):
            halves = [tensors.pop(f"blk.0.{part}.weight")[0] for part in parts]
            tensors[f"blk.0.{merged}.weight"] = np.concatenate(halves, axis)
        tensors["blk.3.nextn.enorm.weight"] = np.ones(72, np.float32)

    model, path = write_model(tmp_path, "qwen3_5_moe"), tmp_path / "model.gguf"
    convert(
        tmp_path, path, settings={"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}, edit=merge
    )
    assert differences(model, engine_for(path)).max() < 1e-3


def test_gemmas_27b_is_known_by_its_depth(tmp_path):
    write_model(tmp_path, "gemma2", num_hidden_layers=46, head_dim=2, intermediate_size=2)
    convert(tmp_path, path := tmp_path / "model.gguf")
    assert gguf_config(path)["query_pre_attn_scalar"] == 72 // 6


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [
        ("llama", "F16", "float16"),
        ("llama", "BF16", "bfloat16"),
        ("llama", "Q8_0", "float16"),
        ("gemma2", "Q8_0", "bfloat16"),
    ],
)
def test_the_dtype_suits_the_tensors_and_the_family(tmp_path, name, kind, dtype):
    write_model(tmp_path, name, hidden_size=96, intermediate_size=32, head_dim=16)
    convert(tmp_path, path := tmp_path / "model.gguf", lambda name: Type[kind])
    assert read_gguf_spec(path).dtype == dtype
