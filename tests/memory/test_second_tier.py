"""The prefix cache's second tier in plans."""

import pytest
import transformers

from tests.support.plans import planned, spec_of
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.memory.suggestions import suggestions

MODEL, ON_A_GPU = "Qwen2.5-7B-Instruct", "--device arc-b580 --load-in-low-bit sym_int4"


@pytest.mark.parametrize("split", ["", "-tp 2", "-pp 2"])
def test_it_is_in_main_memory_and_changes_nothing_else(split):
    without, usual = (planned(MODEL, f"{ON_A_GPU} {split} {flag}") for flag in ("--kv-offloading-size 0", ""))
    assert (without.second_tier_bytes, usual.device) == (0, without.device)
    assert 0.99 * 8 * GIB < usual.second_tier_bytes <= 8 * GIB
    assert usual.host.peak_bytes - without.host.peak_bytes == pytest.approx(
        usual.second_tier_bytes, rel=0.001
    )
    assert usual.second_tier.tokens * 28 * 2 * 4 * 128 * 2 == pytest.approx(
        usual.second_tier_bytes, rel=0.001
    )


def test_left_open_it_takes_only_what_is_left():
    words = "--device cpu --load-in-low-bit sym_int4 --max-model-len 4096 --max-num-seqs 1"
    words += " --max-num-batched-tokens 64"
    least = planned(MODEL, f"{words} --kv-offloading-size 0").host.peak_bytes
    exact, more = (planned(MODEL, f"{words} --memory-limit {least + spare}") for spare in (0, 100 * MIB))
    assert (exact.fits, exact.second_tier_bytes) == (True, 0)
    assert more.fits
    assert 95 * MIB < more.second_tier_bytes < 100 * MIB
    assert planned(MODEL, words.replace("--max-num-seqs 1", "")).second_tier.tokens // 4096 == 4
    assert planned(MODEL, f"{words} --no-enable-prefix-caching").second_tier_bytes == 0


@pytest.mark.parametrize("words", ["--num-gpu-blocks-override 256", "--max-model-len 4096 --max-num-seqs 1"])
def test_it_stays_small_beside_a_cache_of_a_given_size_in_the_same_memory(words):
    words += " --load-in-low-bit sym_int4 --memory-limit 16GiB"
    assert 700 * MIB < planned("SmolLM2-1.7B-Instruct", words).second_tier_bytes <= 768 * MIB
    assert planned("SmolLM2-1.7B-Instruct", f"{words} --device arc-b580").second_tier_bytes > 2048 * MIB


def test_a_given_size_must_fit():
    refused = planned(MODEL, words := f"{ON_A_GPU} --host-memory 16GiB --kv-offloading-size 20")
    assert not refused.fits
    (flags,) = (found.flags for found in suggestions(refused) if found.cost == "less prefix reuse")
    assert planned(MODEL, " ".join([words, *flags])).second_tier_bytes > 8 * GIB


def test_a_hybrid_has_room_for_both_states_and_keys():
    spec = spec_of(transformers.AutoConfig.for_model("qwen3_5").to_dict())
    tier = planned(spec, "--device h200 --dtype bfloat16 --kv-offloading-size 1").second_tier
    assert (tier.states, tier.tokens // 1000) in ((10, 16), (10, 17))
    assert planned(spec, "--device h200 --state-snapshots 0").second_tier_bytes == 0
