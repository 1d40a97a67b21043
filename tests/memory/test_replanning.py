from dataclasses import replace

from tests.support.plans import planned
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.memory.budget import Budget
from xpu_llm.memory.replanning import plan_restart


def restart(first, available_bytes):
    return plan_restart(first, Budget(available_bytes, first.config.budget.limit_bytes))


def first_plan(words=""):
    plan = planned("SmolLM2-1.7B-Instruct", f"--load-in-low-bit sym_int4 --memory-limit 4GiB {words}")
    assert plan.fits
    return plan


def test_the_plan_stays_while_it_fits():
    first = first_plan()
    assert restart(first, int(4.2 * GIB)) is first


def test_the_cache_gives_way_first_and_the_context_then():
    first = first_plan()
    smaller, shorter = restart(first, 3500 * MIB), restart(first, 2 * GIB)
    assert (smaller.fits, shorter.fits) == (True, True)
    assert smaller.host.peak_bytes < 3500 * MIB
    assert replace(smaller.limits, kv_blocks=first.limits.kv_blocks) == first.limits
    assert shorter.limits.max_model_len < first.limits.max_model_len
    assert not restart(first, GIB // 2).fits


def test_a_given_setting_stays():
    assert not restart(first_plan("--max-model-len 8192"), 2 * GIB).fits
