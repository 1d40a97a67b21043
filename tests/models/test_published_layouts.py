"""Published checkpoints' config keys and tensor names, which differ from what transformers writes today."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json
from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from tests.support.plans import spec_of, write_config
from xpu_llm.base.errors import InputError
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.models.loader import shard_parts
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.spec.shards import ModelShard

# Shape fields, and tensor names with their shapes where those are known. Each entry names its sources.
PUBLISHED = json.loads((Path(__file__).parent / "data/published.json").read_text())


class Index:
    """A checkpoint of which only the names are known."""

    def __init__(self, tensors):
        self.tensors, self.read = tensors, set()

    def __contains__(self, name):
        return self._pattern(name) in self.tensors

    def has_prefix(self, prefix):
        return any(name.startswith(prefix) for name in self.tensors)

    def find(self, name, shape, either_way):
        assert self.tensors[self._pattern(name)] in (None, list(shape), [shape[0], *shape[:0:-1]])
        self.read.add(self._pattern(name))

    def _pattern(self, name):
        return re.sub(r"experts\.\d+", "experts.{E}", re.sub(r"layers\.\d+", "layers.{L}", name))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_means_what_transformers_reads_in_it(tmp_path, name):
    ours = spec_of(PUBLISHED[name]["config"])
    text = transformers.AutoConfig.from_pretrained(
        write_config(tmp_path, PUBLISHED[name]["config"])
    ).get_text_config()
    spelled_out = spec_of(json.loads(text.to_json_string(use_diff=False)))
    assert not ours.unsupported
    # These two may stand outside the text model's config. The test below shows whether the head is tied.
    assert replace(spelled_out, dtype=ours.dtype, tied_head=ours.tied_head) == ours


@pytest.mark.parametrize("name", [name for name, entry in PUBLISHED.items() if "tensors" in entry])
def test_every_tensor_of_the_text_model_is_found_and_no_other(name):
    model, index = spec_of(PUBLISHED[name]["config"]), Index(PUBLISHED[name]["tensors"])
    list(
        shard_parts(
            ModelShard(replace(model, layers=model.layers[:4]), RequestedPrecision().resolve(model.dtype)),
            index,
        )
    )
    assert index.read == {name for name in index.tensors if not re.search("visual|vision|modal|^mtp", name)}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "moe_latent_size", 1024),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "mlp_hidden_act", "gelu"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "time_step_limit", [0, 1]),
        ("MiniMaxAI/MiniMax-M2.5", "scoring_func", "softmax"),
        ("MiniMaxAI/MiniMax-M2.5", "shared_intermediate_size", 1536),
        ("Qwen/Qwen3.6-27B", "output_gate_type", "sigmoid"),
        ("openai/gpt-oss-20b", "index_topk", 2048),
    ],
)
def test_a_key_that_changes_the_arithmetic_is_refused_by_name(name, key, value):
    config = PUBLISHED[name]["config"]
    (gap,) = spec_of(config | {"text_config": config.get("text_config", {}) | {key: value}}).unsupported
    assert key in gap


def reply(folder):
    return run_requests(make_engine(folder), [EngineRequest(list(range(40)), 4, top_logprobs=0)])[0]


def rewrite(folder, tensors):
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    "name",
    [
        "mixtral",
        "qwen3_moe",
        "qwen3_5_moe with vision",
        "gemma3 with vision",
        "gemma4_moe",
        "deepseek_v3",
        "granitemoehybrid",
        "nemotron_h",
        "lfm2_moe",
        "minimax_m2",
    ],
)
def test_tensors_named_and_stacked_as_in_memory_are_the_same_model(tmp_path, name):
    model = write_model(tmp_path, name)
    expected = reply(tmp_path)
    rewrite(tmp_path, model.state_dict())
    assert reply(tmp_path) == expected


def test_experts_stored_as_columns_are_the_same_model(tmp_path):
    tensors = write_model(tmp_path, "qwen3_vl_moe").state_dict()
    rewrite(tmp_path, tensors)
    expected = reply(tmp_path)
    rewrite(tmp_path, {name: t.transpose(1, 2) if ".experts." in name else t for name, t in tensors.items()})
    assert reply(tmp_path) == expected


def test_a_stray_tie_beside_the_text_config_does_not_replace_a_stored_head(tmp_path):
    write_model(tmp_path, "qwen3_5_moe with vision")
    expected = reply(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert reply(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
        ("phi3", "model.layers.0.self_attn.qkv_proj.weight"),
        ("gemma2", "model.layers.1.pre_feedforward_layernorm.weight"),
        ("qwen3_5 with vision", "model.language_model.layers.2.linear_attn.conv1d.weight"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, name, tensor):
    write_model(tmp_path, name)
    tensors = {name: values.clone() for name, values in load_file(tmp_path / "model.safetensors").items()}
    rewrite(tmp_path, tensors | {tensor: torch.cat([tensors[tensor]] * 2)})
    with pytest.raises(InputError, match=f"{tensor} in .* has the shape"):
        make_engine(tmp_path)
    del tensors[tensor]
    rewrite(tmp_path, tensors)
    with pytest.raises(InputError, match=f"lacks the tensor {tensor}"):
        make_engine(tmp_path)
