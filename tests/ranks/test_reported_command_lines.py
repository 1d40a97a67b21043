"""The reports' flags as typed, on a small model of each one's family and format. Case A has one rank."""

import pytest

from tests.serving.test_field_cases import BODIES, read_all
from tests.support.built_checkpoints import build
from tests.support.families import write_model
from tests.support.plans import SHAPES
from tests.support.servers import serving

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 49152, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 9408}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
CASES = {
    "B": (
        ("qwen3_moe", "Qwen3-235B-A22B-FP8"),
        "--host=127.0.0.1 --port=8080 --gpu-memory-utilization=0.95 --load-format=safetensors "
        "--max-num-seqs=64 --tensor-parallel-size 4 --seed=0 --served-model-name qwen3 "
        "--enable-auto-tool-choice --tool-call-parser hermes --async_scheduling",
    ),
    "D, Llama": (("llama3 rope", None), "--tensor-parallel-size 4 --trust-remote-code"),
    "D, Mixtral": (
        ("mixtral", "Mixtral-8x7B-Instruct-v0.1-GPTQ"),
        "--tensor-parallel-size 2 --quantization gptq --dtype half --enforce-eager --max-model-len 5000",
    ),
    "E": (
        ("qwen2", None),
        "--served-model-name qwen-32b --port 8000 --trust-remote-code --gpu-memory-utilization 0.8 "
        "--device cpu --dtype float16 --enforce-eager --load-in-low-bit sym_int4 --max-model-len 9408 "
        "--max-num-batched-tokens 9408 --tensor-parallel-size 4",
    ),
    "Intel's scripts": (
        ("qwen3", None),
        "-tp=2 --gpu-memory-util 0.9 --block-size 8 --quantization sym_int4 --disable-async-output-proc",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_serves(tmp_path, small_model, case):
    (family, quantized_like), flags = CASES[case]
    write_model(folder := tmp_path / "floats", family, **SIZES | HEADS)
    if quantized_like:
        build(folder, folder := tmp_path / "quantized", SHAPES[quantized_like]["quantization_config"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(small_model / name)
    with serving(folder, *flags.split()) as server:
        streams = read_all(server, headers={"X-Request-Id": "shared"}, bodies=BODIES[:4])
        assert {stream.finish_reason for stream in streams} == {"length"}
        if case == "E":
            body = {
                "prompt": list(range(7408)),
                "max_tokens": 900,
                "ignore_eos": True,
                "best_of": 1,
                "logprobs": None,
            }
            usage = server.http.post("/v1/completions", json=body).json()["usage"]
            assert (usage["prompt_tokens"], usage["completion_tokens"]) == (7408, 900)
