"""Two long conversations take turns in a KV cache that holds one, and then the engine is killed mid-reply.

The words are the model and more flags for the server. Give --kv-offloading-size 0 to do without the tier.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

TOKENS, CONTEXT, TURNS = 4000, 4400, 2
SIZES = f"--max-model-len {CONTEXT} --num-gpu-blocks-override {CONTEXT // 16} --max-num-seqs 1"


def stream(url: str, prompt: list[int], tokens: int) -> Iterator[int]:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 1, "seed": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=None) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                yield from json.loads(line[5:])["choices"][0]["token_ids"]


def take_turns(url: str) -> list[int]:
    texts = [random.Random(seed).choices(range(1000, 32000), k=TOKENS) for seed in range(2)]
    for turn in range(TURNS):
        for index, text in enumerate(texts):
            started, reply = time.perf_counter(), stream(url, text, 32)
            first = next(reply)
            print(
                f"Turn {turn + 1} of conversation {index + 1}: {time.perf_counter() - started:.2f} s",
                flush=True,
            )
            text += [first, *reply, *range(1000, 1020)]
    return texts[-1]


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__).parse_known_args()[1]
    command = [sys.executable, "-m", "xpu_llm.serve", *SIZES.split(), *flags, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:

        def logged(pattern: str) -> tuple[re.Match[str], float]:
            return next(
                filter(None, (re.search(pattern, line) for line in server.stdout))
            ), time.perf_counter()

        try:
            url = logged(r"Ready on (\S+)")[0][1]
            reply = stream(url, take_turns(url), 250)
            for _ in range(120):
                next(reply)
            with ThreadPoolExecutor() as pool:
                back = pool.submit(logged, "The engine is back")
                psutil.Process(server.pid).children()[0].kill()
                times = [time.perf_counter() for _ in reply]
            ready = back.result()[1]
            seconds = min(at for at in times if at > ready) - ready
            print(f"After a kill: {seconds:.2f} s from the engine being ready")
        finally:
            server.kill()


if __name__ == "__main__":
    main()
