"""One user's tokens a second on running servers that differ in --speculative-config. The first is the base.

The texts to edit come from Python's standard library. Each prompt goes to the servers in turn.
"""

import argparse
import colorsys
import heapq
import inspect
import json
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from statistics import median

import httpx


def _code(request: str, *functions: object) -> str:
    source = "\n".join(map(inspect.getsource, functions))
    return f"{request} Reply with the complete code.\n\n```python\n{source}```"


def _prose(request: str, topic: str) -> str:
    text = " ".join(topics[topic].split("\n\n", 1)[1].split()[:150]).rpartition(". ")[0]
    return f"{request} Reply with the whole text.\n\n{text}."


TASKS = {
    "edit code": [
        _code("Rename the variables maxc and minc to highest and lowest.", colorsys.rgb_to_hsv),
        _code("Add type hints to this function.", colorsys.hsv_to_rgb),
        _code("Remove the comments from this function.", heapq._siftup),
    ],
    "edit text": [
        _prose("Fix the spelling in this text.", "objects")
        .replace(" the ", " teh ", 3)
        .replace("value", "valeu"),
        _prose('Replace "exception" with "error" in this text.', "exceptions"),
        _prose("Correct the punctuation in this text.", "execmodel").replace(", ", " "),
    ],
    "open chat": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper who finds a message in a bottle.",
        "I have a week in Portugal in May. What should I see?",
        "What are the arguments for and against a four-day working week?",
    ],
}
USERS = 16
CROWD = f"{USERS} users"  # who ask the open questions at once, each in other words


def reply(client: httpx.Client, url: str, prompt: str, tokens: int) -> tuple[list[int], float]:
    """Its tokens, and the seconds from the first to the last."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "return_token_ids": True}
    token_ids, times = [], []
    with client.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                token_ids += json.loads(line[5:])["choices"][0]["token_ids"]
                times.append(time.perf_counter())
    return token_ids, times[-1] - times[0]


def crowd(client: httpx.Client, url: str, tokens: int) -> tuple[list[int], float]:
    """As `reply`, over the whole time."""
    questions = TASKS["open chat"]
    prompts = [f"Question {user}: {questions[user % len(questions)]}" for user in range(USERS)]
    with ThreadPoolExecutor(USERS) as pool:
        started = time.perf_counter()
        replies = list(pool.map(lambda prompt: reply(client, url, prompt, tokens)[0], prompts))
    return [token for own in replies for token in own], time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=200, help="the most in a reply")
    parser.add_argument("--task", action="append", choices=[*TASKS, CROWD], help="default: all")
    options = parser.parse_args()
    with httpx.Client(trust_env=False, timeout=None) as client:
        for task in options.task or [*TASKS, CROWD]:
            rates, differing = defaultdict(list), defaultdict(int)
            for _ in range(options.runs):
                asks = [partial(reply, prompt=prompt) for prompt in TASKS.get(task, ())] or [crowd]
                rounds = [
                    {url: ask(client, url, tokens=options.tokens) for url in options.urls} for ask in asks
                ]
                for url in options.urls:
                    replies = [each[url] for each in rounds]
                    rates[url].append(sum(len(ids) - 1 for ids, _ in replies) / sum(s for _, s in replies))
                    differing[url] += sum(each[url][0] != each[options.urls[0]][0] for each in rounds)
            for url, own in rates.items():
                ratios = [rate / base for rate, base in zip(own, rates[options.urls[0]], strict=True)]
                each = " ".join(f"{ratio:.2f}" for ratio in ratios)
                print(
                    f"{task}  {url}  {median(own):.1f} tokens/s  {median(ratios):.2f}x ({each})  "
                    f"{differing[url]} replies differ",
                    flush=True,
                )


if __name__ == "__main__":
    main()
