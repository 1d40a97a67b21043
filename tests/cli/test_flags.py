import pytest

from tests.support.plans import parse, planned
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import parse_bytes


def precision(words):
    resolved = planned("SmolLM2-1.7B-Instruct", words).precision
    return resolved.layers.name, resolved.vocabulary.name, resolved.kv_dtype


def test_spellings():
    options = parse("my_model --max_num_batched_tokens=10000 --max-model 99 --device CPU -tp 1 --api_key=a_b")
    assert (options.model_name, options.api_key) == ("my_model", "a_b")
    assert (options.max_num_batched_tokens, options.max_model_len, options.device) == (10000, 99, "CPU")


def test_the_last_model_named_counts():
    assert {
        parse(words).model_name for words in ("b", "--model b", "a --model b", "--model a --port 1 b")
    } == {"b"}


def test_precision():
    assert precision("") == ("bfloat16",) * 3
    assert precision("--dtype half") == precision("--load-in-low-bit fp16") == ("float16",) * 3
    assert precision("--load-in-low-bit SYM_INT4") == ("sym_int4", "sym_int8", "float16")
    assert precision("--quantization sym_int8 --dtype float32") == ("sym_int8", "sym_int8", "float32")
    assert precision("--dtype float32 --kv-cache-dtype bf16") == ("float32", "float32", "bfloat16")


def test_flags_without_effect_are_named():
    assert not list(parse("--preemption-mode swap --swap-space 1 --async-scheduling").without_effect())
    idle = parse("--disable-log-stats --gpu-memory-utilization 0.9 --swap-space 1").without_effect()
    assert [flag.split()[0] for flag in idle] == [
        "--disable-log-stats",
        "--gpu-memory-utilization",
        "--swap-space",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max-modle-len 5", "Did you mean --max-model-len"),
        ("--max-num 5", "ambiguous"),
        ("--load-in-low-bit int4", "Did you mean sym_int4"),
        ("--max-num-seqs 0", "--max-num-seqs.*from 1"),
        ("--memory-limit lots", "such as 6GiB"),
        ("--memory-limit 0", "positive"),
        ("--port 70000", "65535"),
        ("--users 9 --max-num-seqs 8", "more than --max-num-seqs"),
    ],
)
def test_a_bad_flag_says_why(words, message):
    with pytest.raises(InputError, match=message):
        precision(words)


def test_sizes():
    assert [parse_bytes(text) for text in ("1.5GiB", "2g", "2 GB", "512mib", "77")] == [
        3 << 29,
        2 << 30,
        2e9,
        1 << 29,
        77,
    ]
