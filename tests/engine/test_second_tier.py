"""The prefix cache's second tier changes no bit of a reply, and outlives the engine."""

import os
import random

import pytest

from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from xpu_llm.base.sampling import Sampling
from xpu_llm.base.sizes import MIB
from xpu_llm.ipc.messages import EngineRequest

ONE_FITS = {"max_model_len": 400, "kv_blocks": 25, "max_num_seqs": 1, "state_snapshots": 2}
FIRST, SECOND, THIRD = (random.Random(seed).choices(range(301), k=330) for seed in range(3))


@pytest.fixture
def file():
    yield (descriptor := os.memfd_create("test"))
    os.close(descriptor)


def reply(engine, prompt, **fields):
    request = EngineRequest(prompt, 20, Sampling(temperature=1, seed=3), top_logprobs=2, **fields)
    (result,) = run_requests(engine, [request])
    return result.generated, result.reused_tokens


def take_turns(engine):
    texts, results = [FIRST, SECOND], []
    for turn in range(4):
        results.append(reply(engine, text := texts[turn % 2]))
        texts[turn % 2] = [*text, *(token.id for token in results[-1][0]), 7]
    return zip(*results, strict=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"kv_dtype": "int16", "block_size": 7, "kv_blocks": 58}),
        ("llama", {"kv_dtype": "int8", "backend": "reference", "max_num_batched_tokens": 16}),
        ("gemma4", {"kv_dtype": "float8_e4m3fn"}),
        ("deepseek_v3", {}),
        ("qwen3_5", {"overlap": True}),
        ("nemotron_h", {"swaps": True}),
        pytest.param("qwen3_5", {"backend": "opencl", "kv_dtype": "int8"}, marks=pytest.mark.slow),
    ],
)
def test_conversations_that_take_turns_are_not_read_again(tmp_path, name, settings):
    write_model(tmp_path, name)
    settings = ONE_FITS | settings
    expected, without = take_turns(make_engine(tmp_path, **settings))
    replies, reused = take_turns(make_engine(tmp_path, second_tier_bytes=16 * MIB, **settings))
    assert replies == expected
    assert max(without) < 64
    assert min(reused[2:]) >= 336


@pytest.mark.slow
def test_a_cache_with_an_allocation_of_its_own_is_copied_through_opencls_staging(tmp_path):
    write_model(tmp_path, "llama", num_attention_heads=36, num_key_value_heads=36, head_dim=128)
    expected, _ = take_turns(make_engine(tmp_path, backend="opencl", **ONE_FITS))
    replies, reused = take_turns(
        make_engine(tmp_path, backend="opencl", second_tier_bytes=99 * MIB, **ONE_FITS)
    )
    assert replies == expected
    assert min(reused[2:]) >= 336


def test_a_salt_keeps_it_apart(tmp_path):
    write_model(tmp_path, "qwen3_5")
    engine = make_engine(tmp_path, second_tier_bytes=16 * MIB, **ONE_FITS)
    turns = [(FIRST, b"a"), (SECOND, b"a"), (FIRST, b"b"), (FIRST, b""), (FIRST, b"a")]
    assert [reply(engine, prompt, cache_salt=salt)[1] for prompt, salt in turns] == [0, 0, 0, 0, 320]


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_a_new_engine_finds_it_unless_it_is_laid_out_anew(tmp_path, name, file):
    write_model(tmp_path, name)

    def served(size, **settings):
        return reply(
            make_engine(tmp_path, second_tier_file=file, second_tier_bytes=size, **ONE_FITS | settings), FIRST
        )

    expected, reused = served(16 * MIB)
    assert reused == 0
    assert served(16 * MIB, kv_blocks=30) == (expected, 320)
    assert served(17 * MIB) == served(4 * MIB) == (expected, 0)
    assert os.fstat(file).st_size <= 4 * MIB


@pytest.mark.parametrize(("name", "size"), [("llama", 140_000), ("qwen3_5", 450_000)])
@pytest.mark.parametrize("group", [0, -1])
def test_a_block_that_a_dying_engine_half_wrote_is_never_used(tmp_path, name, size, group, file):
    write_model(tmp_path, name)
    settings = ONE_FITS | {"second_tier_file": file, "second_tier_bytes": size}
    dying = make_engine(tmp_path, **settings)
    expected = [reply(dying, prompt)[0] for prompt in (THIRD, FIRST)]
    assert reply(make_engine(tmp_path, **settings), FIRST)[1] > 0, "it is too small to show anything"
    blocks = dying._runner._second_tier._caches[group][0]
    copy_out = blocks.copy_out

    def copy_wrongly_and_die(copies):
        for tensor in blocks.tensors:
            tensor.fill_(3)
        copy_out(copies)
        raise SystemExit

    blocks.copy_out = copy_wrongly_and_die
    with pytest.raises(SystemExit):
        reply(dying, THIRD)
    left = os.pread(file, size, 0)
    for prompt, tokens in zip((THIRD, FIRST), expected, strict=True):
        os.pwrite(file, left, 0)
        assert reply(make_engine(tmp_path, **settings), prompt)[0] == tokens
