"""The table's sizes against figures that we did not compute."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.plans import SHAPES, named_spec, planned, spec_of
from xpu_llm.base.sizes import GIB
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.latent_attention import LatentAttention
from xpu_llm.layers.layer import Absent
from xpu_llm.memory.buffer import Kind
from xpu_llm.reports import plan_json
from xpu_llm.spec.families import FAMILIES

# From public vLLM start-up logs; each row names its source.
OBSERVED = json.loads((Path(__file__).parent / "data/observed.json").read_text())

# Where transformers' defaults make no model, or one whose rows we pad.
BEYOND_DEFAULTS = {
    "ministral": {"head_dim": 128},
    "glm4_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "nemotron_h": {"moe_intermediate_size": 7680},
}
SAME_KIND = {"chunked_attention": "sliding_attention", "conv": "linear_attention", "moe": None, "mlp": None}


def kind_of(mixer):
    if isinstance(mixer, Attention | LatentAttention):
        return "sliding_attention" if mixer.window else "full_attention"
    return None if isinstance(mixer, Absent) else "linear_attention"


def weights(model, words=""):
    return planned(model, f"--device h200 {words}").device.by_kind[Kind.WEIGHTS]


@pytest.mark.parametrize("row", OBSERVED, ids=lambda row: row["model"])
def test_against_start_up_logs(row):
    words = (
        f"--dtype {row['dtype']} --kv-cache-dtype {row['kv_cache_dtype']} -tp {row['tensor_parallel_size']}"
    )
    result = plan_json.as_json(planned(row["model"], f"--device h100-80gb {words}"), [])
    if "weights_gib_per_rank" in row:
        assert result["per_device"]["weights_bytes"] == pytest.approx(
            row["weights_gib_per_rank"] * GIB, rel=0.03
        )
    if "kv_tokens" in row:
        assert result["kv_bytes_per_token"] == pytest.approx(
            row["kv_gib_per_rank"] * GIB / row["kv_tokens"], rel=0.015
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_parameters_and_layer_kinds_of_transformers(family):
    config = transformers.AutoConfig.for_model(family, **BEYOND_DEFAULTS.get(family, {}))
    text = config.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(text)
    model.pooler = None  # an encoder's, which belongs to its pooling head
    spec = spec_of(json.loads(config.to_json_string(use_diff=False)))
    head = 0 if spec.tied_head else text.vocab_size * text.hidden_size
    # transformers keeps some vectors as buffers, and has no weights for a norm that only divides.
    vectors = weights(spec, "--dtype float32 --cpu-offload-gb 0") // 4 - model.num_parameters() - head
    assert 0 <= vectors < len(spec.layers) * text.hidden_size / 4
    if kinds := getattr(text, "layer_types", None):
        assert [kind_of(layer.mixer) for layer in spec.layers] == [
            SAME_KIND.get(kind, kind) for kind in kinds
        ]


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 4 + 16 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": False}, 16),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, 4 + 32 / 64),
        ({"quant_method": "fp8", "activation_scheme": "static"}, 8.125),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8.125),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, 4.25),
        ({"load_in_8bit": True}, 8.125),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"num_bits": 4, "group_size": 128}}},
                "ignore": ["lm_head"],
            },
            4.125,
        ),
        ({"quant_method": "awq", "modules_to_not_convert": ["mlp", "self_attn"]}, 16),
        (
            {
                "quant_method": "fp8",
                "ignored_layers": ["re:.*layers.1?[0-5]\\.", *(f"model.layers.{n}" for n in range(6, 10))],
            },
            12.0625,
        ),
    ],
)
def test_bits_per_weight_of_quantized_checkpoints(quantization, bits):
    shape, in_layers = SHAPES["Llama-2-7b-chat-hf"], 32 * 4096 * (4 * 4096 + 3 * 11008)
    saved = weights("Llama-2-7b-chat-hf") - weights(spec_of(shape | {"quantization_config": quantization}))
    assert 16 - 8 * saved / in_layers == pytest.approx(bits, abs=0.001)


@pytest.mark.parametrize("model", ["Qwen2.5-7B-Instruct", "phi-4", "Qwen3-235B-A22B-FP8", "gemma-2-9b-it"])
@pytest.mark.parametrize("ranks", [2, 3, 5, 7, 16])
def test_a_tensor_split_deals_everything_out_once_and_the_fullest_rank_counts(model, ranks):
    result, whole = planned(model, f"--device h200 -tp {ranks}"), named_spec(model).layers[0]
    slices = [next(iter(shard.layers)) for shard in result.tables for _ in shard.ranks]
    assert len(slices) == ranks
    assert min(piece.mixer.query_heads for piece in slices) > 0
    assert sum(piece.mixer.query_heads for piece in slices) == whole.mixer.query_heads
    assert sum(piece.mixer.kv_heads for piece in slices) == max(whole.mixer.kv_heads, ranks)
    dealt = "held" if "A22B" in model else "width"
    assert sum(getattr(piece.feed_forward, dealt) for piece in slices) == getattr(whole.feed_forward, dealt)
    summary = plan_json.as_json(result, [])
    assert summary["per_device"]["peak_bytes"] == max(rank["peak_bytes"] for rank in summary["ranks"])


@pytest.mark.parametrize(("model", "second_copy"), [("phi-4", 0), ("gemma-2-9b-it", 256000 * 3584 * 2)])
def test_a_pipeline_holds_each_layer_once_and_a_tied_head_twice(model, second_copy):
    ranks = plan_json.as_json(planned(model, "--device h200 -pp 9"), [])["ranks"]
    assert sum(rank["weights_bytes"] for rank in ranks) == weights(model) + second_copy


def test_a_windowed_layer_holds_its_window():
    words = "--device h200 --users 2 --max-model-len 8192 --max-num-batched-tokens 256"
    per_layer_token = 2 * 8 * 256 * 2
    tokens = 21 * 2 * 8192 + 21 * (2 * (4096 + 16) + 256)
    assert planned("gemma-2-9b-it", words).device.by_kind[Kind.KV_CACHE] == tokens * per_layer_token


def test_recurrent_state_follows_the_requests_and_not_the_context():
    spec = spec_of(transformers.AutoConfig.for_model("qwen3_5").to_dict())
    short, long = (
        planned(spec, f"--device h200 --dtype bfloat16 --users 3 --max-model-len {n}") for n in (512, 32768)
    )
    per_layer = 32 * 128 * 128 * 4 + 8192 * 3 * 2
    assert short.device.by_kind[Kind.STATE] == long.device.by_kind[Kind.STATE] == (3 + 6) * 24 * per_layer
    for words, snapshots in (("--state-snapshots 1", 1), ("--no-enable-prefix-caching", 0)):
        fewer = planned(spec, f"--device h200 --dtype bfloat16 --users 3 {words}")
        assert fewer.device.by_kind[Kind.STATE] == (3 + snapshots) * 24 * per_layer
    assert short.kv_bytes_per_token == 8 * 2 * 4 * 256 * 2
