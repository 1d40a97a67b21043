from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.plans import CASE_E, SHAPES, planned, run_config_for
from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Offload
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.memory import sizing
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.reports import plan_json, report
from xpu_llm.spec.devices import catalogue

SMOL, LLAMA = "SmolLM2-1.7B-Instruct", "Llama-3.1-8B-Instruct"


def test_without_a_limit_the_cpu_cache_is_modest():
    assert planned(SMOL).limits.kv_tokens == planned(SMOL).limits.max_model_len == 8192
    assert planned(SMOL, "--max-model-len 1024").device.by_kind[Kind.KV_CACHE] <= GIB
    assert planned(LLAMA).device.by_kind[Kind.KV_CACHE] == 4 * GIB


def test_a_budget_is_used_up_but_never_beyond_what_requests_can_use():
    assert 6 * GIB - 4 * MIB < planned(SMOL, "--memory-limit 6GiB").device.peak_bytes <= 6 * GIB
    assert (
        planned(SMOL, "--memory-limit 40GiB --max-num-seqs 3 --max-model-len 1000").limits.kv_blocks == 3 * 63
    )
    assert planned(SMOL, "--max-num-seqs 1 --max-model-len 64").limits.kv_blocks == 4
    assert planned(LLAMA, "--device h100").device.peak_bytes == pytest.approx(0.9 * 81079 * MIB, rel=0.002)


def test_a_limit_above_the_free_memory_does_not_count():
    assert planned(SMOL, "--memory-limit 100GiB", available=8 * GIB).device.peak_bytes < 8 * GIB


def test_an_open_context_shrinks_to_the_cache_and_a_given_one_is_refused():
    assert planned(SMOL, "--num-gpu-blocks-override 256").limits.max_model_len == 4096
    assert not planned(SMOL, "--num-gpu-blocks-override 256 --max-model-len 4097").fits
    assert planned(SMOL, "--memory-limit 4GiB").fits
    assert not planned(SMOL, "--memory-limit 4GiB --max-model-len 8192").fits


@pytest.mark.parametrize(
    ("words", "message"),
    [("--max-model-len 8193", "8193.*8192"), ("-tp 33", "32 heads"), ("-pp 25", "24 layers")],
)
def test_sizes_beyond_the_model_are_bad_input(words, message):
    with pytest.raises(InputError, match=message):
        planned(SMOL, words)


def test_a_32b_model_with_a_long_prompt_fits_four_a770s_and_not_one():
    assert planned("Qwen1.5-32B-Chat", f"{CASE_E} -tp 4").fits
    refused = planned("Qwen1.5-32B-Chat", CASE_E)
    assert not refused.fits
    assert "--tensor-parallel-size" in suggestions(refused)[-1].flags


def test_suggestions_are_the_mildest_steps_and_the_cheapest_comes_first():
    refused = planned(
        "Qwen2.5-7B-Instruct",
        "--device arc-pro-b50 --load-in-low-bit sym_int8 --max-model-len 32768 --users 4",
    )
    assert [suggestion.flags for suggestion in suggestions(refused)] == [
        ("--max-model-len", "24576"),
        ("--users", "3"),
        ("--kv-cache-dtype", "int8"),
        ("--load-in-low-bit", "rot4"),
        ("--tensor-parallel-size", "2"),
    ]


def test_where_no_one_setting_suffices_several_are_combined():
    words = "--memory-limit 2GiB --max-model-len 8192"
    first, *_ = suggestions(planned(SMOL, words, available=3 * GIB))
    assert ({"--kv-cache-dtype", "--load-in-low-bit"} <= set(first.flags), first.max_model_len) == (
        True,
        8192,
    )
    (only,) = suggestions(planned(SMOL, words, available=2 * GIB))
    assert {"--max-model-len", "--load-in-low-bit"} <= set(only.flags)


def test_no_allocation_passes_the_cap_of_an_a770():
    wide = planned("gemma-2-9b-it", "--device a770 --dtype float32 -pp 8 --max-num-seqs 8")
    assert plan_json.as_json(wide, [])["per_device"]["largest_allocation_bytes"] <= 4094 * MIB
    words = "--load-in-low-bit sym_int4 --max-num-batched-tokens 140000"
    assert planned(SMOL, f"{words} --device arc-pro-b50").fits
    assert "in one piece" in report.verdict(planned(SMOL, f"{words} --device a770"), SMOL)


def test_a_cache_above_the_cap_is_served_in_pieces():
    plan = planned(SMOL, "--device a770 --load-in-low-bit sym_int4")
    assert plan.device.by_kind[Kind.KV_CACHE] > 4 * GIB > plan.device.largest_allocation_bytes
    assert not list(report.gaps(plan))


def test_a_matrix_above_the_cap_is_served_in_slabs():
    wide = planned(
        "gemma-2-9b-it", "--device a770 --dtype float32 -pp 8 --max-num-seqs 8 --max-model-len 512"
    )
    huge = replace(wide, config=replace(wide.config, model=replace(wide.config.model, vocab_size=320_001)))
    assert (huge.fits, report.gaps(huge)) == (True, [])
    table = [buffer for buffers in huge.tables.values() for buffer in buffers]
    assert max(buffer.bytes for buffer in table) <= 4094 * MIB
    held = sum(b.bytes for b in table if b.name.startswith("embedding"))
    assert held == pytest.approx(320_001 * 3584 * 4, rel=1e-4)  # in whole panels


def test_an_open_cache_keeps_each_layer_under_the_cap():
    words = "--device a770 -pp 16"
    plan = planned("Llama-2-7b-chat-hf", words)
    assert 3.9 * GIB < max(rank.largest_allocation_bytes for rank in plan.by_shard.values()) <= 4094 * MIB
    assert not report.gaps(plan)
    given = planned("Llama-2-7b-chat-hf", f"{words} --num-gpu-blocks-override {plan.limits.kv_blocks + 64}")
    assert "one layer's KV cache" in "".join(report.gaps(given))


def test_swap_space_is_on_the_host():
    def swap(words):
        result = planned(LLAMA, f"--device h100 {words}")
        assert result.device.by_kind[Kind.SWAP] == 0
        return result.host.by_kind[Kind.SWAP]

    assert swap("") == 0
    assert swap("--preemption-mode swap") == 4 * GIB
    assert swap("--preemption-mode swap --num-gpu-blocks-override 512") == GIB
    assert swap("--preemption-mode swap --swap-space 1.5 -tp 2") == 3 * GIB
    refused = planned(LLAMA, "--device h100 --preemption-mode swap --swap-space 16 --memory-limit 8GiB")
    assert ("--swap-space", "6") in [suggestion.flags for suggestion in suggestions(refused)]


def test_each_option_is_the_fewest_gpus_that_hold_the_users():
    load = "--users 16 --max-model-len 8192"
    options = sizing.options(run_config_for(LLAMA, load), lambda gpu: OPENCL if gpu.kind == "xpu" else GPU)
    totals = [
        option.plan.limits.parallel.ranks * option.plan.config.budget.gpu.memory_bytes for option in options
    ]
    assert totals == sorted(totals)
    assert {option.device for option in options} == {
        name for name, gpu in catalogue().items() if not gpu.integrated
    }
    for option in options:
        words, count = f"{load} {' '.join(option.flags)}", option.plan.limits.parallel.ranks
        assert planned(LLAMA, words).limits.kv_tokens >= 16 * 8192
        assert planned(LLAMA, words).fits
        assert count == 1 or not planned(LLAMA, f"{words} -tp {count - 1}").fits


def test_the_frontier_is_exact():
    for context, users in sizing.frontier(run_config_for(LLAMA, "--device arc-pro-b60")):
        words = f"--device arc-pro-b60 --max-model-len {context} --users"
        assert users == 0 or planned(LLAMA, f"{words} {users}").fits
        assert not planned(LLAMA, f"{words} {users + 1}").fits


def optional(flag, values):
    return st.just("") | values.map(lambda value: f"{flag} {value}")


def joined(*parts):
    return st.tuples(*parts).map(" ".join)


@st.composite
def runs(draw):
    model = draw(st.sampled_from([*sorted(SHAPES), "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3.6-35B-A3B"]))
    formats = st.sampled_from(["sym_int4", "sym_int8", "nf4", "fp16"])
    return model, draw(
        joined(
            st.sampled_from(["cpu", *catalogue()]).map("--device {}".format),
            st.just("")
            if "quantization_config" in SHAPES.get(model, ())
            else optional("--load-in-low-bit", formats),
            optional("--kv-cache-dtype", st.sampled_from(["fp8", "int8", "float32"])),
            optional("-tp", st.integers(1, 8)),
            optional("-pp", st.integers(1, 3)),
            optional("--block-size", st.sampled_from([8, 64])),
            optional("--preemption-mode", st.just("swap")),
        )
    )


@settings(max_examples=150)
@given(
    run=runs(),
    sizes=joined(
        optional("--memory-limit", st.integers(300 * MIB, 40 * GIB)),
        optional("--gpu-memory-utilization", st.integers(30, 100).map(lambda percent: percent / 100)),
        optional("--max-model-len", st.integers(1, 4096)),
        optional("--max-num-batched-tokens", st.integers(1, 65536)),
        optional("--max-num-seqs", st.integers(64, 1024)),
        optional("--users", st.integers(1, 64)),
        optional("--num-gpu-blocks-override", st.integers(1, 20000)),
    ),
)
def test_given_settings_stay_and_every_suggestion_fits(run, sizes):
    model, words = run[0], f"{run[1]} {sizes}"
    result = planned(model, words)
    asked = vars(result.config.limits) | dict.fromkeys(
        ["max_allocation_bytes", "draft_states"]
    )  # no flag sets them
    limits = replace(result.limits, parallel=replace(result.limits.parallel, offload=Offload()))
    assert all(asked[name] in (None, value) for name, value in vars(limits).items())
    assert result.fits == smallest_plan(result.config).fits
    if not result.fits:
        for suggestion in suggestions(result):
            changed = planned(model, " ".join([words, *suggestion.flags]))
            assert (changed.fits, changed.limits.max_model_len) == (True, suggestion.max_model_len)


@settings(max_examples=150)
@given(
    run=runs(),
    sizes=st.fixed_dictionaries(
        {
            "--max-num-batched-tokens": st.integers(1, 9000),
            "--max-num-seqs": st.integers(1, 300),
            "--users": st.integers(1, 30),
            "--max-model-len": st.integers(1, 2000),
        }
    ),
    data=st.data(),
)
def test_more_tokens_users_or_context_never_lower_the_need(run, sizes, data):
    grown = data.draw(st.sampled_from(sorted(sizes)))
    larger = sizes | {grown: sizes[grown] + data.draw(st.integers(1, sizes[grown]))}
    assume(all(s["--users"] <= s["--max-num-seqs"] for s in (sizes, larger)))
    before, after = (
        smallest_plan(
            run_config_for(
                run[0],
                " ".join([run[1], "--cpu-offload-gb 0", *(f"{flag} {value}" for flag, value in s.items())]),
            )
        )
        for s in (sizes, larger)
    )
    assert after.device.peak_bytes >= before.device.peak_bytes
    assert after.host.peak_bytes >= before.host.peak_bytes
