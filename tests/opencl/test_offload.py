"""Real servers whose model is split between the OpenCL backend and the CPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.completions import command, complete, streamed
from tests.support.families import MIXTURES, write_model
from tests.support.opencl import ON_THE_CPU
from tests.support.plans import write_config
from tests.support.servers import serving
from xpu_llm.base.sizes import MIB

SMALL = "--max-model-len", 48, "--max-num-seqs", 2, "--max-num-batched-tokens", 2


def greedy(model, prompt, count):
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def half_of_the_experts(*flags):
    everything = json.loads(command("plan", *flags, "--n-cpu-moe", 99, "--json").stdout)["offload"]
    return "--cpu-offload-gb", everything["bytes"] / 2**31


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
def test_each_mixture_agrees_with_transformers_through_a_kill(small_model, tmp_path, name):
    model = write_model(tmp_path, name)
    flags = tmp_path, "--tokenizer", small_model, "--dtype", "float32", *SMALL, *ON_THE_CPU
    with serving(*flags, *half_of_the_experts(*flags)) as server:
        assert streamed(server, server.kill_engine, max_tokens=40) == greedy(model, [5, 6, 7], 40)
        drawn = {"temperature": 0.8, "seed": 1, "max_tokens": 40}
        assert streamed(server, server.kill_engine, **drawn) == complete(server, **drawn)[0]
        assert ("Offload: " in server.log, "Warning" in server.log) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("qwen3_5_moe", "--n-cpu-moe 2 -tp 2"),
        ("qwen3_5_moe", "--n-cpu-moe 3 -pp 2"),
        ("qwen3_5", "--cpu-offload-gb 0.0002 -tp 2"),
        ("gemma3", "--cpu-offload-gb 1 -pp 2"),
        (
            "gemma3",
            "--cpu-offload-gb 0.0004 --preemption-mode swap --block-size 4 --num-gpu-blocks-override 12",
        ),
    ],
)
def test_with_swapping_and_several_cards(small_model, tmp_path, name, split):
    model, prompts = write_model(tmp_path, name), ([5, 6], [30, 31])
    flags = tmp_path, "--tokenizer", small_model, "--dtype", "float32", *SMALL, *split.split()
    with serving(*flags, *ON_THE_CPU) as server, ThreadPoolExecutor() as pool:
        replies = pool.map(lambda prompt: complete(server, prompt=prompt, max_tokens=36)[0], prompts)
        assert list(replies) == [greedy(model, prompt, 36) for prompt in prompts]
        assert ("Offload: " in server.log, "Warning" in server.log) == (True, False)


@pytest.mark.slow
def test_a_model_saved_while_split_is_the_one_that_the_cpu_saves(small_model, tmp_path):
    write_model(source := tmp_path / "source", "qwen2_moe")
    flags = source, "--tokenizer", small_model, "--load-in-low-bit", "sym_int4", *SMALL
    split = *ON_THE_CPU, *half_of_the_experts(*flags, *ON_THE_CPU)
    for name, own in (("whole", ()), ("split", split)):
        with serving(*flags, *own, "--low-bit-save-path", tmp_path / name):
            pass
    whole, ours = (
        [p.read_bytes() for p in sorted((tmp_path / name).glob("*.safetensors"))]
        for name in ("whole", "split")
    )
    assert whole
    assert ours == whole


@pytest.mark.slow
def test_a_model_larger_than_the_card_stays_within_both_plans(small_model, tmp_path, layer):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "intermediate_size": 512, "head_dim": 64}
    counts = {"num_hidden_layers": 6, "num_experts": 128, "num_experts_per_tok": 2, "num_attention_heads": 8}
    others = {"model_type": "qwen3_moe", "vocab_size": 49152, "max_position_embeddings": 256}
    write_config(tmp_path, sizes | counts | others | {"num_key_value_heads": 2})
    flags = tmp_path, "--tokenizer", small_model, "--load-format", "dummy", "--load-in-low-bit", "sym_int4"
    flags += *ON_THE_CPU, "--card-memory", "600MiB", "--max-num-batched-tokens", 64, "--max-num-seqs", 2
    assert command("plan", *flags, "--cpu-offload-gb", 0).returncode == 3
    planned = json.loads(command("plan", *flags, "--json").stdout)
    card = planned["per_device"]
    assert 0 < planned["offload"]["experts"] < 6 * 128
    assert planned["offload"]["streams"]
    with serving(*flags, env=layer.env) as server:
        assert len(complete(server, prompt=list(range(100, 300)), max_tokens=40)[0]) == 40
        server.measure()
        assert "Warning" not in server.log
        allocated = sum(map(int, layer.take("allocations")))
        assert allocated == card["peak_bytes"] - card["reserves"]["driver and kernels"] < 600 * MIB
        assert server.peak_bytes <= planned["host"]["peak_bytes"]
