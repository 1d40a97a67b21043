"""The prefix cache's second tier in real servers."""

import random

import pytest

from tests.support.completions import GREEDY, complete
from tests.support.families import write_model
from tests.support.servers import serving

PROMPTS = [random.Random(seed).choices(range(301), k=1000) for seed in range(2)]


def cached_tokens(server, prompt):
    response = server.http.post("/v1/completions", json=GREEDY | {"prompt": prompt})
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    "split", ["", *(pytest.param(split, marks=pytest.mark.slow) for split in ("-tp 2", "-pp 2"))]
)
def test_it_is_on_by_default_and_outlives_a_killed_engine(small_model, tmp_path, split):
    write_model(tmp_path, "qwen3_5", max_position_embeddings=4096)
    flags = tmp_path, "--tokenizer", small_model, "--max-model-len", 1100, "--num-gpu-blocks-override", 70
    with serving(*flags, "--max-num-seqs", 2, *split.split()) as server:
        assert "The prefix cache's second tier holds" in server.log
        expected = [complete(server, prompt=prompt) for prompt in PROMPTS]
        assert cached_tokens(server, PROMPTS[0]) == 992
        server.ranks[-1].kill()
        server.wait_for_log("The engine is back")
        assert cached_tokens(server, PROMPTS[1]) == 992
        assert [complete(server, prompt=prompt) for prompt in PROMPTS] == expected
