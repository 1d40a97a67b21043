"""The GPU backend in real server processes, on a strict stand-in for the GPU."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.families import write_model
from tests.support.gpus import A770, B70, H100, INTEGRATED, StandIn
from tests.support.servers import failed_start, serving
from xpu_llm.cli.main import main

SMALL_STEPS = ("--max-num-batched-tokens", 4, "--max-model-len", 64)
LARGE_STEPS = ("--max-num-batched-tokens", 260, "--step-timeout", 600)  # slow in the interpreter
GREEDY = {"prompt": [5, 6, 7, 8, 9, 10], "temperature": 0}
SAMPLED = {"prompt": [20, 21, 22], "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.5, "seed": 4}
STEERED = {"prompt": [30], "seed": 5, "logit_bias": {"40": 3}, "structured_outputs": {"regex": "[A-Z]{9}"}}


def complete(server, body):
    common = {"max_tokens": 5, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}
    response = server.http.post("/v1/completions", json=common | body)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"][1:]


def assert_agrees(server, reference, *bodies):
    with ThreadPoolExecutor() as pool:
        for body, (tokens, scores) in zip(
            bodies, pool.map(lambda b: complete(server, b), bodies), strict=True
        ):
            expected_tokens, expected_scores = complete(reference, body)
            assert tokens == expected_tokens
            assert scores == pytest.approx(expected_scores, abs=0.02)


@pytest.mark.slow
def test_the_interpreted_kernels_give_the_tokens_of_the_reference(model, reference):
    with serving(*model, "--backend", "triton", "--preemption-mode", "swap", *SMALL_STEPS) as server:
        assert_agrees(server, reference, GREEDY | {"echo": True}, SAMPLED)


def test_the_gpu_backend_serves_tokens(model, reference, tmp_path):
    gpu = StandIn(tmp_path, B70)
    with serving(
        *model, *gpu.flags, "--max-num-batched-tokens", 2, "--max-model-len", 16, env=gpu.env
    ) as server:
        assert_agrees(server, reference, GREEDY | {"max_tokens": 2})
        assert gpu.take_notes()["graph"] > 0
        assert "Warning" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(("kv_dtype", "dtype"), [("int8", "auto"), ("fp8", "float32")])
def test_an_8_bit_cache_and_a_draft_model_on_a_gpu(model, tmp_path, kv_dtype, dtype):
    """The reference computes in float32. In 16 bits, some keys would round to the next fp8, up to 12% off."""
    gpu = StandIn(tmp_path, B70)
    flags = *model, "--kv-cache-dtype", kv_dtype, "--dtype", dtype, "--preemption-mode", "swap"
    drafting = "--speculative-config", json.dumps({"model": str(model[0])})
    with (
        serving(*flags, "--backend", "reference") as reference,
        serving(*flags, *gpu.flags, *drafting, *SMALL_STEPS, "--step-timeout", 600, env=gpu.env) as server,
    ):
        assert_agrees(server, reference, GREEDY)
        assert "Warning" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"), [("qwen2_moe", "--n-cpu-moe 1"), ("gemma3", "--cpu-offload-gb 0.0004")]
)
def test_a_gpu_shares_a_model_with_the_cpu(small_model, tmp_path, name, split):
    write_model(folder := tmp_path / "model", name)
    gpu = StandIn(tmp_path, B70)
    flags = folder, "--tokenizer", small_model, "--dtype", "float32", "--max-num-seqs", 2
    sizes = "--max-num-batched-tokens", 32, "--max-model-len", 64, "--step-timeout", 600
    with (
        serving(*flags, "--backend", "reference") as reference,
        serving(*flags, *gpu.flags, *split.split(), *sizes, env=gpu.env) as server,
    ):
        assert_agrees(server, reference, GREEDY, GREEDY | {"prompt": list(range(40))})
        assert ("Offload: " in server.log, "Warning" in server.log) == (True, False)


@pytest.mark.slow
def test_unequal_cards_serve_in_the_order_of_their_names(model, reference, tmp_path):
    gpu = StandIn(tmp_path, A770, B70)
    flags = *model, "--backend", "triton", *SMALL_STEPS
    status, message = failed_start(*flags, "--device", "b70,b70", env=gpu.env)
    assert (status, "one Arc Pro B70 more" in message) == (2, True), message
    with serving(*flags, "--device", "arc-pro-b70,arc-a770-16gb", env=gpu.env) as server:
        assert_agrees(server, reference, GREEDY)
        assert [rank.environ()["ZE_AFFINITY_MASK"] for rank in server.ranks] == ["1", "0"]


@pytest.mark.slow
def test_an_a770_reads_prompts_through_onednn_and_decodes_in_graphs(model, reference, tmp_path):
    gpu = StandIn(tmp_path, INTEGRATED, A770)
    with serving(*model, *gpu.flags, *LARGE_STEPS, env=gpu.env, start_seconds=900) as server:
        assert gpu.take_notes()["GPU 1"] == 1
        assert_agrees(server, reference, {"prompt": list(range(1, 281)), "temperature": 0})
        notes = gpu.take_notes()
        assert notes["int4"] > 0
        assert notes["fused attention"] > 0
        assert (notes["upload"], notes["download"], notes["graph"]) == (6, 6, 5), "one each way for each step"
        assert_agrees(server, reference, GREEDY, SAMPLED)
        assert "Warning" not in server.log
        assert re.search(r"A770 Graphics; its largest step took .* of .* planned", server.log)
        assert server.http.get("/v1/models").json()["data"][0]["device_bytes_per_second"] == 560e9


@pytest.mark.slow
def test_a_lost_device_is_named_and_the_stream_goes_on(model, reference, tmp_path):
    gpu = StandIn(tmp_path, A770, B70, A770)
    env = gpu.env | {"ZE_AFFINITY_MASK": "1,2"}
    with serving(*model, *gpu.flags, *SMALL_STEPS, "--enforce-eager", env=env) as server:
        body = GREEDY | {"max_tokens": 5, "ignore_eos": True, "stream": True, "return_token_ids": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            first = next(events)
            gpu.lose()
            tokens = [token for event in (first, *events) for token in event["choices"][0]["token_ids"]]
        assert tokens == complete(reference, GREEDY)[0]
        server.wait_for_log("The device was lost")
        assert_agrees(server, reference, STEERED)
        notes = gpu.take_notes()
        assert (notes["GPU 1"], notes["graph"]) == (2, 0)
        assert notes["int4"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("card", "kind"), [(H100, "cuda"), (A770, "xpu")], ids=["h100", "a770"])
def test_rotated_weights(model, tmp_path, card, kind):
    gpu, flags = StandIn(tmp_path, card, kind=kind), (*model, "--load-in-low-bit", "rot4")
    with (
        serving(*flags, "--backend", "reference") as reference,
        serving(*flags, *gpu.flags, *SMALL_STEPS, env=gpu.env) as server,
    ):
        assert_agrees(server, reference, GREEDY)
        assert gpu.take_notes()["graph"] > 0
        assert "Warning" not in server.log


@pytest.mark.slow
def test_cuda_with_swapping(model, reference, tmp_path):
    gpu = StandIn(tmp_path, H100, kind="cuda")
    flags = "--preemption-mode", "swap", "--max-model-len", 12, "--block-size", 4
    flags += "--num-gpu-blocks-override", 4, "--no-enable-prefix-caching"  # its second tier moves blocks too
    flags += "--speculative-config", '{"method": "none"}'  # with drafts, one may end before the cache is full
    with serving(*model, *gpu.flags, *SMALL_STEPS, *flags, env=gpu.env) as server:
        gpu.take_notes()
        # Both are admitted, whichever comes first, and then outgrow the cache.
        bodies = [GREEDY | {"prompt": prompt, "max_tokens": 9} for prompt in ([5, 6], [30, 31])]
        assert_agrees(server, reference, *bodies)
        notes = gpu.take_notes()
        assert min(notes["moved to cpu"], notes["moved to cuda"], notes["graph"]) > 0, notes
        assert "Warning" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "phi4 with longrope", "qwen3_5_moe"])
@pytest.mark.parametrize("faults", [{}, {"*": "unbuildable"}], ids=["triton", "torch"])
def test_other_families_pass_the_self_check(small_model, tmp_path, name, faults):
    write_model(tmp_path / "model", name)
    model = (
        tmp_path / "model",
        "--tokenizer",
        small_model,
        "--max-num-seqs",
        2,
        "--dtype",
        "float32",
        *SMALL_STEPS,
    )
    gpu = StandIn(tmp_path, B70, kernel_faults=faults)
    with (
        serving(*model, *gpu.flags, env=gpu.env) as server,
        serving(*model, "--backend", "reference") as reference,
    ):
        gpu.take_notes()
        assert_agrees(server, reference, {"prompt": list(range(20)), "temperature": 0}, SAMPLED)
        assert "is off by" not in server.log
        if not faults:
            notes = gpu.take_notes()
            assert notes["download"] == notes["graph"] > 0, "a step waited for the GPU"
            assert "Warning" not in server.log


@pytest.mark.slow
def test_wrong_experts_and_states_are_replaced(small_model, tmp_path):
    write_model(tmp_path / "model", "qwen3_5_moe")
    faults = dict.fromkeys(("experts_few", "convolve", "delta_rule"), "wrong")
    gpu = StandIn(tmp_path, B70, kernel_faults=faults)
    with serving(
        tmp_path / "model", "--tokenizer", small_model, *gpu.flags, *SMALL_STEPS, env=gpu.env
    ) as server:
        failed = re.findall(r"Warning: Triton failed the self-check for (\w+)", server.log)
        assert set(failed) == {"experts", "convolve", "delta_rule"}


@pytest.mark.slow
def test_wrong_and_unbuildable_kernels_are_replaced(model, reference, tmp_path):
    faults = {"norm": "wrong", "rope_store": "wrong", "sample": "unbuildable"}
    gpu = StandIn(tmp_path, B70, kernel_faults=faults)
    with serving(*model, *gpu.flags, *SMALL_STEPS, env=gpu.env) as server:
        assert_agrees(server, reference, GREEDY, SAMPLED)
        assert (
            set(re.findall(r"Warning: Triton failed the self-check for (\w+)", server.log)) == faults.keys()
        )


@pytest.mark.slow
def test_without_any_kernel_it_serves_in_plain_torch(model, reference, tmp_path):
    gpu = StandIn(tmp_path, A770, kernel_faults={"*": "unbuildable"})
    with serving(*model, *gpu.flags, *LARGE_STEPS, env=gpu.env, start_seconds=900) as server:
        assert_agrees(
            server, reference, {"prompt": list(range(1, 281)), "temperature": 0, "echo": True}, SAMPLED
        )


@pytest.mark.slow
def test_the_benchmark_takes_its_limit_from_the_gpu(model, tmp_path, capsys):
    gpu = StandIn(tmp_path, B70, kernel_faults={"*": "unbuildable"})
    in_a_pod = gpu.env | {"KUBERNETES_SERVICE_HOST": "set"}
    with serving(*model, *gpu.flags, "--max-num-batched-tokens", 32, env=in_a_pod) as server:
        assert "--host 0.0.0.0" in server.log
        assert (
            main(["bench", server.url, "--workload", "one-user", "--runs", "1", "--vocab-size", "300"]) == 0
        )
    assert "is rated at 608.0 GB/s" in capsys.readouterr().out


@pytest.mark.slow
def test_a_compiler_that_ends_the_process_is_given_up(model, reference, tmp_path):
    gpu = StandIn(tmp_path, B70, kernel_faults={"*": "fatal"})
    with serving(*model, *gpu.flags, *SMALL_STEPS, env=gpu.env) as server:
        assert_agrees(server, reference, GREEDY)
        assert "an earlier start crashed or hung in it" in server.log
        assert server.log.count("exited with status 70") == 2


@pytest.mark.slow
def test_without_graphs_it_runs_eagerly(model, reference, tmp_path):
    gpu = StandIn(tmp_path, B70, graphs=False)
    with serving(*model, *gpu.flags, *SMALL_STEPS, env=gpu.env) as server:
        assert_agrees(server, reference, GREEDY)
        assert "capturing a graph failed" in server.log


@pytest.mark.slow
def test_a_correct_gpu_passes_in_bfloat16(model, tmp_path):
    gpu = StandIn(tmp_path, B70, kernel_faults={"*": "unbuildable"})
    with serving(
        *model, *gpu.flags, "--dtype", "bfloat16", "--max-num-batched-tokens", 260, env=gpu.env
    ) as server:
        assert "is off by" not in server.log
        assert len(complete(server, GREEDY)[0]) == 5


@pytest.mark.slow
def test_an_a770_serves_an_embedding_above_4_gib(small_model, tmp_path):
    sizes = {"vocab_size": 1_100_000, "hidden_size": 2048, "intermediate_size": 64, "num_hidden_layers": 1}
    rest = {"model_type": "llama", "num_attention_heads": 16, "tie_word_embeddings": True}
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(sizes | rest | {"max_position_embeddings": 64}))
    flags = (folder, "--tokenizer", small_model, "--load-format", "dummy", "--dtype", "float16", *SMALL_STEPS)
    flags += ("--max-num-seqs", 2, "--step-timeout", 600)
    body = GREEDY | {"prompt": [5, 1_099_999, 600_000], "echo": True, "max_tokens": 2}
    with serving(*flags) as on_cpu:
        expected_tokens, expected_scores = complete(on_cpu, body)
    gpu = StandIn(tmp_path, A770, kernel_faults={"*": "unbuildable"})  # the interpreter would take hours
    with serving(*flags, *gpu.flags, "--enforce-eager", env=gpu.env) as server:
        tokens, scores = complete(server, body)
    assert tokens == expected_tokens
    assert scores == pytest.approx(expected_scores, abs=0.05)


@pytest.mark.slow
def test_an_allocation_that_the_driver_refuses_is_out_of_memory(model, tmp_path):
    gpu = StandIn(tmp_path, A770, max_allocation=1000)
    status, message = failed_start(*model, *gpu.flags, env=gpu.env)
    assert (status, "ran out of memory" in message) == (3, True)


def doctor(*words, env=None):
    command = [
        sys.executable,
        "-c",
        "import sys, xpu_llm.cli.main as m; sys.exit(m.main())",
        "doctor",
        *words,
    ]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env)


def test_doctor_on_the_cpu(model):
    config = model[0] / "config.json"
    result = doctor("--json", "--device", "cpu", "--config", config)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["devices"][0]["kind"]) == (0, True, "cpu")
    assert report["verdict"].startswith("ready to serve on")
    assert len({kernel["call"].split()[0] for kernel in report["self_check"]["kernels"]}) == 9
    assert all(kernel["seconds"] > 0 for kernel in report["self_check"]["kernels"])


@pytest.mark.slow
def test_doctor_checks_every_kind_of_layer_of_a_model_that_would_not_fit(tmp_path):
    write_model(tmp_path, "qwen3_5_moe with vision")
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 4000, "layer_types": None, "moe_intermediate_size": 65536}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = json.loads(doctor("--json", "--device", "cpu", "--config", tmp_path / "config.json").stdout)
    assert report["ok"], report["self_check"]
    ops = {kernel["call"].split()[0] for kernel in report["self_check"]["kernels"]}
    assert {"experts", "convolve", "delta_rule", "attention"} <= ops


@pytest.mark.slow
def test_doctor_reports_a_wrong_kernel(model, tmp_path):
    gpu = StandIn(tmp_path, B70, kernel_faults={"*": "unbuildable", "norm": "wrong"})
    result = doctor(*gpu.flags, "--config", model[0] / "config.json", env=gpu.env)
    assert result.returncode == 1, result.stderr
    assert "xpu: Intel(R) Graphics [0xe223], 8.00 GiB" in result.stdout
    assert re.search(r"norm 64 float16, Triton +1: FAILED \(its result is off", result.stdout)
    assert re.search(r"norm 64 float16, plain torch +1: \d+\*", result.stdout)
    # Fused attention leaves the decoding sequences to a Triton kernel, so it fails too.
    verdict = "Verdict: usable, but slower. Wrong kernels (Triton, fused attention)"
    assert result.stdout.splitlines()[-1].startswith(verdict)


@pytest.mark.slow
def test_a_named_device_that_is_absent_is_bad_input(model, tmp_path):
    gpu = StandIn(tmp_path)
    assert failed_start(*model, *gpu.flags, env=gpu.env)[0] == doctor(*gpu.flags, env=gpu.env).returncode == 2
