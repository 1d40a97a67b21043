"""--load-in-low-bit auto, and the room of the run that gives the rotated formats their statistics."""

from dataclasses import replace

import pytest

from tests.support.plans import named_spec, planned, run_config_for
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB
from xpu_llm.memory.auto_bits import with_raised_bits
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.buffers.sample_run import sample_run_bytes
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.quant.formats import FORMATS
from xpu_llm.reports import report

DENSE, MIXTURE = "microsoft/phi-4", "Qwen/Qwen3-30B-A3B"
AUTO = "--load-in-low-bit auto"


def bits(plan):
    return [FORMATS[chosen.name].bits for chosen in plan.precision.chosen]


@pytest.mark.parametrize(("model", "device"), [(DENSE, "arc-b580"), (MIXTURE, "arc-pro-b60")])
def test_it_fills_the_card_and_gives_up_bits_for_context(model, device):
    short, long = (planned(model, f"{AUTO} --device {device} --max-model-len {n}") for n in (2048, 8192))
    for plan in (short, long):
        assert (plan.fits, bool(plan.limits.parallel.offload)) == (True, False)
        assert plan.limits.max_num_batched_tokens >= 256
        assert len(set(bits(plan))) > 1
    assert all(more >= fewer for more, fewer in zip(bits(short), bits(long), strict=True))
    cache_gain = (8192 - 2048) * long.kv_bytes_per_token
    weights_loss = short.device.by_kind[Kind.WEIGHTS] - long.device.by_kind[Kind.WEIGHTS]
    assert weights_loss == pytest.approx(cache_gain, abs=100 * MIB)


def test_attention_gets_more_bits_than_the_experts_and_it_says_so():
    plan = planned(MIXTURE, f"{AUTO} --device arc-pro-b60")
    rows = dict(line.split() for line in report.choices(plan) if line.startswith("  "))
    assert rows["experts_gate_up"] == rows["experts_down"]
    assert len(rows["qkv"]) == 48
    assert min(rows["qkv"]) > max(rows["experts_down"])


def test_with_room_to_spare_all_has_eight_bits_and_without_room_three():
    assert set(bits(planned(DENSE, f"{AUTO} --device arc-pro-b70"))) == {8}
    offloading = planned(
        "google/gemma-3-27b-it", f"{AUTO} --device arc-b580 --host-memory 64GiB --cpu-offload-gb 0"
    )
    assert set(bits(offloading)) == {3}


@pytest.mark.parametrize(
    ("model", "format", "table"),
    [
        ("Qwen/Qwen3-0.6B", "rot4", "fp6"),
        ("Qwen/Qwen3-0.6B", "rot6", "sym_int8"),
        (MIXTURE, "rot4", "sym_int8"),
    ],
)
def test_a_calibrated_model_spends_a_fixed_size_and_no_matrix_loses_bits(model, format, table):
    config = run_config_for(model, f"--device cpu --load-in-low-bit {format}")
    raised = smallest_plan(replace(config, precision=with_raised_bits(config.model, config.precision)))
    assert all(own > FORMATS[format].bits for own in bits(raised))
    assert raised.precision.vocabulary.name == table
    if format == "rot4":
        plain = planned(model, "--device cpu --load-in-low-bit sym_int4")
        assert 0.94 < raised.host.by_kind[Kind.WEIGHTS] / plain.host.by_kind[Kind.WEIGHTS] <= 0.95


def test_a_refusal_suggests_flags_that_fit():
    words = f"{AUTO} --device arc-b580 --max-model-len 16384 --users 4"
    assert not (refused := planned(DENSE, words)).fits
    assert (found := suggestions(refused))
    assert all(planned(DENSE, " ".join([words, *suggestion.flags])).fits for suggestion in found)


def test_beside_a_gpu_the_sample_run_counts_in_main_memory():
    rot4, sym_int4 = (
        planned(DENSE, f"--device arc-pro-b60 --load-in-low-bit {n}") for n in ("rot4", "sym_int4")
    )
    needed = sample_run_bytes(named_spec(DENSE), rot4.limits.threads)
    assert rot4.host.loading_bytes - sym_int4.host.loading_bytes == pytest.approx(needed, rel=0.1)


@pytest.mark.parametrize(
    ("words", "dtype"),
    [
        ("--device cpu --load-in-low-bit rot4", "int16"),
        (f"--device cpu {AUTO}", "int16"),
        ("--device cpu --load-in-low-bit rot4 --dtype bfloat16", "bfloat16"),
        ("--device cpu --load-in-low-bit sym_int4", "float16"),
        ("--device arc-b580 --load-in-low-bit rot4", "float16"),
    ],
)
def test_only_the_cpu_takes_the_int16_cache_and_only_beside_rotated_weights(words, dtype):
    assert planned(DENSE, words).precision.kv_dtype == dtype


def test_a_gpu_refuses_the_int16_cache():
    with pytest.raises(InputError, match="only for the CPU"):
        planned(DENSE, "--device arc-b580 --kv-cache-dtype int16")
