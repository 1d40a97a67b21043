import pytest
from hypothesis import given
from hypothesis import strategies as st

from xpu_llm.cli import flags
from xpu_llm.cli.parser import Parser
from xpu_llm.memory.planner import Budget, Wish, plan
from xpu_llm.memory.suggestions import suggestions
from xpu_llm.memory.table import Kind
from xpu_llm.spec.backends import CPU
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.model import Attention, Dense, Layer, ModelSpec, Rope
from xpu_llm.spec.sizes import GIB, MIB


def llama(layers, hidden, heads, kv_heads, width, vocab_size, context, tied):
    attention = Attention(heads, kv_heads, hidden // heads, Rope(hidden // heads, 1e4))
    return ModelSpec(
        "llama",
        vocab_size,
        hidden,
        (Layer(attention, Dense(width)),) * layers,
        1e-5,
        tied,
        context,
        "bfloat16",
    )


SMOLLM2 = llama(24, 2048, 32, 32, 8192, 49152, 8192, tied=True)
LLAMA3 = llama(32, 4096, 32, 8, 14336, 128256, 131072, tied=False)


def planned(words="", model=SMOLLM2, available=64 * GIB):
    parser = Parser()
    flags.add_run_flags(parser)
    options = parser.parse(words.split())
    budget = Budget(available, options.memory_limit)
    return plan(Wish(model, flags.requested_precision(options), flags.requested_limits(options), CPU, budget))


def test_weights_match_the_published_parameter_counts():
    for model, parameters in ((SMOLLM2, 1_711_376_384), (LLAMA3, 8_030_261_248)):
        assert planned("--dtype float32", model).bytes_of(Kind.WEIGHTS) == 4 * parameters


def test_without_a_limit_the_cache_is_modest():
    assert planned().limits.kv_tokens == planned().limits.max_model_len == 8192
    assert planned("--max-model-len 1024").bytes_of(Kind.KV_CACHE) <= GIB
    assert planned(model=LLAMA3).bytes_of(Kind.KV_CACHE) == 4 * GIB


def test_a_limit_is_used_up_but_never_beyond_what_requests_can_use():
    assert 6 * GIB - 4 * MIB < planned("--memory-limit 6GiB").peak_bytes <= 6 * GIB
    assert planned("--memory-limit 40GiB --max-num-seqs 3 --max-model-len 1000").limits.kv_blocks == 3 * 63
    assert planned("--max-num-seqs 1 --max-model-len 64").limits.kv_blocks == 4


def test_a_limit_above_the_free_memory_does_not_count():
    assert planned("--memory-limit 100GiB", available=8 * GIB).peak_bytes < 8 * GIB


def test_an_open_context_shrinks_to_the_cache_and_a_given_one_is_refused():
    assert planned("--num-gpu-blocks-override 256").limits.max_model_len == 4096
    assert not planned("--num-gpu-blocks-override 256 --max-model-len 4097").fits
    assert planned("--memory-limit 4GiB").fits
    assert not planned("--memory-limit 4GiB --max-model-len 8192").fits


def test_a_context_beyond_the_model_is_bad_input():
    with pytest.raises(InputError, match=r"8193.*8192"):
        planned("--max-model-len 8193")


def optional(flag, values):
    return st.just("") | values.map(lambda value: f"{flag} {value}")


@given(
    words=st.tuples(
        optional("--memory-limit", st.integers(300 * MIB, 8 * GIB)),
        optional("--max-model-len", st.integers(1, 8192)),
        optional("--max-num-batched-tokens", st.integers(1, 16384)),
        optional("--max-num-seqs", st.integers(1, 1024)),
        optional("--num-gpu-blocks-override", st.integers(1, 2000)),
        optional("--load-in-low-bit", st.sampled_from(["sym_int4", "sym_int8"])),
    ).map(" ".join),
    available=st.integers(GIB, 16 * GIB),
)
def test_given_settings_stay_and_every_suggestion_fits(words, available):
    result = planned(words, available=available)
    assert all(
        value in (None, getattr(result.limits, name)) for name, value in vars(result.wish.limits).items()
    )
    if not result.fits:
        for suggestion in suggestions(result):
            assert planned(" ".join([words, *suggestion.flags]), available=available).fits
