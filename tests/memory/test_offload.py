import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.plans import named_spec, planned
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.memory.splits import Splits
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.reports import plan_json, report

MIXTURE, DENSE = "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3.5-27B"
A770 = "--device arc-a770-16gb --load-in-low-bit sym_int4"


def test_a_mixture_larger_than_the_card_gets_a_long_context_and_fills_the_card():
    plan = planned(MIXTURE, f"{A770} --host-memory 32GiB")
    assert (plan.fits, plan.limits.max_model_len, plan.limits.parallel.offload.streams) == (True, 32768, True)
    assert plan.budget.device_bytes - plan.device.peak_bytes < 64 * MIB
    whole = planned(MIXTURE, "--device b70 --load-in-low-bit sym_int4")
    assert not whole.limits.parallel.offload
    weights = plan.device.by_kind[Kind.WEIGHTS] + plan_json.as_json(plan, [])["host"]["weights_bytes"]
    assert weights == pytest.approx(whole.device.by_kind[Kind.WEIGHTS], rel=0.01)


@pytest.mark.parametrize(
    ("words", "available", "place", "way_out"),
    [
        ("--host-memory 3GiB", 64, "of main memory", "--host-memory"),
        ("", 3, "on Arc A770", "--host-memory"),
        ("--n-cpu-moe 20", 3, "--host-memory describes another", "--host-memory"),
        ("--host-memory 32GiB --cpu-offload-gb 0", 64, "on Arc A770", "--cpu-offload-gb"),
        ("--n-cpu-moe 2", 64, "on Arc A770", "--n-cpu-moe"),
        ("--n-cpu-moe 48 --host-memory 12GiB", 64, "of main memory", "--n-cpu-moe"),
    ],
)
def test_either_memory_refuses(words, available, place, way_out):
    refused = planned(MIXTURE, f"{A770} {words}", available * GIB)
    assert (refused.fits, place in report.verdict(refused, MIXTURE)) == (False, True)
    assert next(s.flags[0] for s in suggestions(refused) if s.max_model_len >= 8192) == way_out


def test_a_split_that_is_set_by_hand_stays():
    assert (
        planned(MIXTURE, f"{A770} --n-cpu-moe 20").limits.parallel.offload.experts == (128,) * 20 + (0,) * 28
    )
    assert planned(MIXTURE, f"{A770} --n-cpu-moe 999").limits.parallel.offload.experts == (128,) * 48
    assert 7 * GIB - 3 * MIB < planned(MIXTURE, f"{A770} --cpu-offload-gb 7").offloaded_bytes <= 7 * GIB
    assert not planned(MIXTURE, f"{A770} --no-op-offload").limits.parallel.offload.streams


def test_a_dense_model_offloads_only_when_asked():
    assert not planned(DENSE, A770).fits
    plan = planned(DENSE, f"{A770} --cpu-offload-gb 6")
    assert (plan.fits, 5.7 * GIB < plan.offloaded_bytes <= 6 * GIB) == (True, True)
    assert plan.limits.parallel.offload.layers[:3] == (0, 1, 2)
    assert plan.host.by_kind[Kind.KV_CACHE] > 0


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        (DENSE, "--device b580 --n-cpu-moe 4", "this model is dense"),
        (MIXTURE, "--device b580 --n-cpu-moe 4 --cpu-offload-gb 2", "Give one of them"),
        (DENSE, "--device arc-b580,arc-b850", "no device named 'arc-b850'"),
        (DENSE, "--device arc-b580,", "no device named ''"),
        (DENSE, "--device arc-b580,rtx-3090", "one kind"),
        (DENSE, "--device arc-b580,arc-140v", "integrated"),
        (DENSE, "--device b580,b580,b580 -tp 2", "lists 3 GPUs"),
        (DENSE, "--device b580,b580 -pp 3", "lists 2 GPUs"),
    ],
)
def test_bad_input_names_its_cause(model, words, message):
    with pytest.raises(InputError, match=message):
        planned(model, words)


@given(count=st.integers(0, 48 * 128))
def test_a_split_has_its_count_in_as_few_layers_as_give_up_half(count):
    experts = Splits(planned(MIXTURE, A770).config).at(count).experts
    assert sum(experts) == count
    assert sum(map(bool, experts)) == min(48, -(-count // 64))
    assert max(experts, default=0) <= max(64, -(-count // 48))


@st.composite
def runs(draw):
    model = draw(st.sampled_from([MIXTURE, DENSE, "Qwen/Qwen3.6-35B-A3B", "Qwen/Qwen3.5-122B-A10B"]))
    cards = st.sampled_from(["a750", "b580", "a770", "b60", "b70"])
    splits = ["", f"--cpu-offload-gb {draw(st.integers(0, 30))}", "--no-op-offload"]
    splits += [f"--n-cpu-moe {draw(st.integers(0, 50))}"] * any(named_spec(model).experts)
    words = [
        f"--device {','.join(draw(st.lists(cards, min_size=1, max_size=3)))}",
        f"--host-memory {draw(st.integers(2, 128))}GiB",
        draw(st.sampled_from(splits)),
        draw(st.sampled_from(["", "--load-in-low-bit sym_int8", "--load-in-low-bit sym_int4"])),
        draw(st.sampled_from(["", "--max-model-len 3000", "--max-model-len 40000", "--users 8"])),
        draw(st.sampled_from(["", "--max-num-seqs 64", "--max-num-batched-tokens 8192"])),
    ]
    return model, " ".join(words)


@settings(max_examples=40)
@given(run=runs())
def test_both_memories_hold_what_fits_and_every_suggestion_fits(run):
    model, words = run
    plan = planned(model, words)
    assert plan.fits == smallest_plan(plan.config).fits
    if plan.fits:
        assert plan.host.peak_bytes <= 0.9 * plan.config.budget.available_bytes
        for rank, gpu in enumerate(plan.config.budget.gpus):
            assert plan.of_rank(rank).peak_bytes <= 0.9 * gpu.memory_bytes
    for suggestion in [] if plan.fits else suggestions(plan):
        changed = planned(model, " ".join([words, *suggestion.flags]))
        assert (changed.fits, changed.limits.max_model_len) == (True, suggestion.max_model_len)
