import itertools
import random

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.models.test_against_transformers import logprobs
from tests.support.engines import run_requests
from tests.support.families import write_model
from tests.support.gguf_files import Type, config_for, convert, engine_for, model_with
from xpu_llm.checkpoint.gguf.config import gguf_config, read_gguf_spec
from xpu_llm.checkpoint.gguf.reader import GgufCheckpoint
from xpu_llm.checkpoint.stored_layout import conversions
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.models.loader import shard_parts
from xpu_llm.quant.codecs import codec
from xpu_llm.spec.shards import ModelShard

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


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_a_file_of_mixed_types_equals_transformers_on_the_same_weights(tmp_path, name):
    write_model(tmp_path, name, **WIDE | WIDE_CASES[name])
    names = ("Q4_K", "Q6_K", "Q5_K", "Q4_0", "Q8_0", "Q5_1", "F16", "Q4_1", "Q5_0")
    types, path = itertools.cycle(Type[name] for name in names), tmp_path / "model.gguf"
    weights = convert(tmp_path, path, lambda name: next(types))
    checkpoint, spec = GgufCheckpoint(path), read_gguf_spec(path)
    by_name = {key.replace("language_model.", ""): tensor for key, tensor in weights.items()}
    for key, truth in by_name.items():
        first = len(truth) // 3  # within a head
        values = checkpoint.find(key, tuple(truth.shape)).read(slice(first, len(truth)))
        assert_close(values.view(truth[first:].shape), truth[first:])

    # A random model magnifies what widening rounds off, so transformers gets the weights as they are held.
    for part in shard_parts(ModelShard(spec, config_for(path, dtype="float32").precision), checkpoint):
        if (format := part.weight.format) is not None and format.group_size is not None:
            for run, _ in part.runs(part.source):
                truth = by_name[part.source.name][rows := slice(run.start, run.stop)]
                held = codec(format).dequantize(part.stored.read_as(format, rows), truth.shape[1])
                assert (held - truth).norm() < (0.007 if format.bits == 8 else 0.001) * truth.norm()
                truth.copy_(held)
    model = model_with(tmp_path, weights, tmp_path / "same")
    assert differences(model, engine_for(path, "reference", dtype="float32")).median() < 0.01
    assert "Q6_K as sym_int8" in conversions(spec, spec.layers)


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
