"""Embeds the same passages through a server and with sentence-transformers, which take turns.

Ours is timed at the openai client, so with tokenizing, HTTP and JSON. Unknown flags go to the server.
"""

import argparse
import random
import re
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
import openai
import torch
from sentence_transformers import SentenceTransformer

from xpu_llm.cli.chat.server import own_server

_KEY = "speed"


def passages(count: int, seed: int) -> list[str]:
    """Of 20 to 120 words, about as long as MS MARCO's, from the prose of Python's own manual."""
    lines = (line for topic in topics.values() for line in topic.splitlines())
    words = " ".join(line for line in lines if re.fullmatch(r"[A-Za-z][\w ,.;]*", line)).split()
    chance = random.Random(seed)
    starts = chance.sample(range(len(words) - 120), count)
    return [" ".join(words[start : start + chance.randint(20, 120)]) for start in starts]


def timed(embed: Callable[[list[str]], Any], texts: list[str]) -> tuple[float, Any]:
    began, vectors = time.perf_counter(), np.array(embed(texts))
    return time.perf_counter() - began, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--format", default="sym_int8")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    options, flags = parser.parse_known_args()

    reference = SentenceTransformer(options.model, device="cpu")
    with own_server(
        [options.model, "--device", "cpu", "--load-in-low-bit", options.format, *flags], _KEY
    ) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=_KEY)

        def ours(texts: list[str]) -> list[list[float]]:
            cut = {"truncate_prompt_tokens": -1}
            reply = client.embeddings.create(model=options.model, input=texts, extra_body=cut)
            return [item.embedding for item in reply.data]

        sides: dict[str, Callable[[list[str]], Any]] = {
            "xpu-llm": ours,
            "sentence-transformers": reference.encode,
        }
        for embed in sides.values():
            embed(passages(32, seed=-1))
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        cosines = []
        for run in range(options.runs):
            texts, vectors = passages(options.passages, seed=run), []  # new ones, which no cache holds
            for name, embed in sides.items():
                taken, result = timed(embed, texts)
                seconds[name].append(taken)
                vectors.append(result)
            cosines += list((vectors[0] * vectors[1]).sum(axis=1))

    tokens = np.mean([len(ids) for ids in reference.tokenizer(texts, truncation=True)["input_ids"]])
    print(
        f"{options.model}: {len(texts)} passages of {tokens:.0f} tokens, on {torch.get_num_threads()} threads"
    )
    for name, times in seconds.items():
        print(
            f"{name:22} {len(texts) / median(times):7.1f} a second  ({' '.join(f'{t:.2f}' for t in times)} s)"
        )
    ratio = median(seconds["sentence-transformers"]) / median(seconds["xpu-llm"])
    print(f"{options.format} is {ratio:.2f} times as fast.")
    print(f"The cosine is {np.mean(cosines):.5f} on average, and at least {min(cosines):.5f}.")


if __name__ == "__main__":
    main()
