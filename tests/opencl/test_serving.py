"""Real servers on the OpenCL backend."""

import json
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest

from tests.support import PROSE, quick_only
from tests.support.completions import command, complete, streamed
from tests.support.families import write_model
from tests.support.opencl import ON_THE_CPU
from tests.support.servers import failed_start, serving


@pytest.mark.parametrize("format", quick_only(["sym_int4", "rot4"], "sym_int4"))
def test_a_real_model_agrees_with_the_cpu_backend_within_its_plan_and_through_a_kill(
    small_model, layer, format
):
    flags = small_model, "--load-in-low-bit", format, "--max-model-len", 128, "--max-num-seqs", 2
    flags += "--max-num-batched-tokens", 16
    scoring = {"prompt": PROSE[:240], "echo": True, "max_tokens": 1}
    with serving(*flags) as on_cpu:
        expected = complete(on_cpu, **scoring)[1]
    flags += *ON_THE_CPU, "--card-memory", "1GiB"
    planned = json.loads(command("plan", *flags, "--json").stdout)["per_device"]
    with serving(*flags, env=layer.env) as server:
        scores = complete(server, **scoring)[1]
        assert fmean(abs(ours - theirs) for ours, theirs in zip(scores, expected, strict=True)) < 0.1
        assert "Warning" not in server.log
        assert (
            sum(map(int, layer.take("allocations")))
            == planned["peak_bytes"] - planned["reserves"]["driver and kernels"]
        )

        drawn = {
            "prompt": "The capital of France is",
            "temperature": 0.8,
            "top_p": 0.9,
            "seed": 1,
            "max_tokens": 12,
        }
        assert streamed(server, server.kill_engine, **drawn) == complete(server, **drawn)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_moe"])
@pytest.mark.parametrize(
    "split",
    [
        "--preemption-mode swap --kv-cache-dtype int8 --block-size 4 --num-gpu-blocks-override 12",
        "-tp 2",
        "-pp 2",
    ],
)
def test_swapping_and_several_cards(small_model, tmp_path, name, split):
    write_model(tmp_path, name)
    flags = tmp_path, "--tokenizer", small_model, "--dtype", "float32", *split.split()
    flags += "--max-model-len", 40, "--max-num-seqs", 2, "--max-num-batched-tokens", 2
    bodies = [{"prompt": prompt, "max_tokens": 36} for prompt in ([5, 6], [30, 31])]
    with serving(*flags, "--backend", "reference") as reference:
        expected = [complete(reference, **body) for body in bodies]
    with serving(*flags, *ON_THE_CPU) as server, ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda body: complete(server, **body), bodies))
        for (tokens, scores), (expected_tokens, expected_scores) in zip(replies, expected, strict=True):
            assert (tokens, scores) == (expected_tokens, pytest.approx(expected_scores, abs=0.02))
        assert "Warning" not in server.log
        if "swap" in split:
            (line,) = (
                line
                for line in server.http.get("/metrics").text.splitlines()
                if line.startswith("vllm:num_preemptions_total")
            )
            assert float(line.split()[-1]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("lose", "The device was lost"), ("hang", "The engine hung")])
def test_a_stream_outlives_the_device(tiny, layer, fault, words):
    with serving(*tiny, *ON_THE_CPU, "--step-timeout", 10, env=layer.env) as server:
        tokens = streamed(server, lambda: layer.ask(fault), max_tokens=60)
        assert tokens == complete(server, max_tokens=60)[0]
        server.wait_for_log(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prologue", "words"),
    [
        ("", "cannot build the kernel product"),  # the CPU's compiler does not know DPAS
        ("#define intel_sub_group_i8_i8_matrix_mad_k32(a, b, sum) (sum)\n", "its result is off by"),
    ],
)
def test_on_an_arc_a_variant_that_fails_gives_way(tiny, layer, prologue, words):
    with serving(*tiny) as on_cpu:
        expected = complete(on_cpu)[0]
    layer.pose_as_arc()
    layer.ask("prologue", prologue)
    with serving(*tiny, "--device", "xpu", env=layer.env) as server:
        assert complete(server)[0] == expected
        assert "through OpenCL (dpas_16, dp4a_16)" in server.log
        warning = next(
            line for line in server.log.splitlines() if "dpas_16 failed the self-check for linear" in line
        )
        assert words in warning
        assert server.http.get("/v1/models").json()["data"][0]["device_bytes_per_second"] == 456e9
    assert all("greater-than-4GB" in options for options in layer.take("options"))


@pytest.mark.slow
def test_a_wrong_fusion_gives_way(tiny, layer):
    layer.forget_binaries()
    layer.ask("prologue", "#define atomic_fetch_add_explicit(...) (-1)\n")  # so no work-group merges
    with serving(*tiny) as on_cpu, serving(*tiny, *ON_THE_CPU, env=layer.env) as server:
        assert complete(server)[0] == complete(on_cpu)[0]
        assert "fused failed the self-check for fused rope_store" in server.log


@pytest.mark.slow
def test_doctor_reports_an_arcs_checks_and_speeds(tiny, layer):
    layer.pose_as_arc()
    layer.env["XPU_LLM_OPENCL_VARIANT"] = "dp4a_16"
    result = command("doctor", "--device", "xpu", "--config", tiny[0] / "config.json", env=layer.env)
    assert result.returncode == 0, result.stdout + result.stderr
    for words in (
        "xpu: Intel(R) Graphics [0xe20b], 11.33 GiB",
        "sym_int4, dp4a_16",
        "of the rated 456 GB/s",
        "Verdict: ready",
    ):
        assert words in result.stdout


@pytest.mark.slow
def test_a_driver_that_builds_nothing_ends_the_start(tiny, layer):
    layer.forget_binaries()
    layer.ask("prologue", "#error out of order\n")
    status, message = failed_start(*tiny, *ON_THE_CPU, env=layer.env)
    assert status == 1
    assert "cannot build the kernel embed" in message
    assert "out of order" in message


@pytest.mark.slow
def test_an_allocation_that_the_driver_refuses_is_out_of_memory(tiny, layer):
    layer.ask("refuse")
    status, message = failed_start(*tiny, *ON_THE_CPU, env=layer.env)
    assert (status, "ran out of memory" in message, "ALLOCATION_FAILURE" in message) == (3, True, True)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (ON_THE_CPU, 2, "xpu-llm[opencl-cpu]"),
        (("--device", "xpu", "--backend", "opencl"), 2, "OpenCL sees 0 xpu devices"),
        (
            ("--device", "xpu", "--card-memory", "8GiB"),
            2,
            "--card-memory needs --device cpu --backend opencl",
        ),
    ],
)
def test_without_a_device_the_cause_is_named(tiny, layer, tmp_path, flags, status, words):
    (vendors := tmp_path / "vendors").mkdir()
    result = failed_start(*tiny, *flags, env=layer.env | {"OCL_ICD_VENDORS": str(vendors)})
    assert (result[0], words in result[1]) == (status, True), result


@pytest.mark.parametrize(
    ("flag", "words"), [("--card-memory", "which offers"), ("--memory-limit", "main memory")]
)
def test_a_card_on_the_cpu_must_fit_in_both_memories(tiny, flag, words):
    result = command("plan", *tiny, *ON_THE_CPU, flag, "200MiB" if "card" in flag else "1400MiB")
    assert (result.returncode, words in " ".join(result.stdout.split())) == (3, True), result.stdout
