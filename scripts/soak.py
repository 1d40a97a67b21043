"""Serves mixed load on a small KV cache while the engine is killed or stopped, and checks every reply.

Each request is first run alone on the quiet server; every later reply to it must be the same. Heavy
clients come and go meanwhile. Flags that this script does not know go to the server.
"""

import argparse
import asyncio
import json
import os
import random
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import heavy_clients
import httpx
from memory_check import children, used_bytes

SERVER_FLAGS = shlex.split(
    "HuggingFaceTB/SmolLM2-135M-Instruct --load-in-low-bit sym_int4 --device cpu --max-model-len 1024 "
    "--num-gpu-blocks-override 80 --preemption-mode swap --swap-space 0.005 --step-timeout 3 --port 0"
)
SERVER_FLAGS += ["--chat-template", heavy_clients.LOOPING_TEMPLATE]
CROWD_SECONDS = 4
SHORT = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
DISTINCT_REQUESTS = 60
LEAVING_SHARE = 0.15
MOST_GROWTH_BYTES = 4 << 20
TEXT = " ".join(" ".join(topics.values()).split())

Request = tuple[str, dict[str, Any]]


def random_request(generator: random.Random) -> Request:
    start = generator.randrange(12) * 5000  # few starts, so that prefixes are shared
    text = TEXT[start : start + generator.choice([30, 30, 200, 200, 600, 2000])]
    body = {
        "max_tokens": generator.choice([8, 60, 150, 300]),
        "ignore_eos": generator.random() < 0.6,
        "seed": generator.randrange(1000),
        "temperature": generator.choice([0, 0.8, 1.1]),
        "top_p": generator.choice([1, 0.9]),
        "repetition_penalty": generator.choice([1, 1, 1.1]),
        "stop": generator.choice([None, None, [" of the", "\n\n"]]),
        "n": generator.choice([1, 1, 1, 2]),
    }
    if generator.random() < 0.5:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": f"Explain: {text}"}]}
    scores = {"echo": True, "logprobs": 2} if generator.random() < 0.3 else {}
    return "/v1/completions", body | {"prompt": text} | scores


async def ask(client: httpx.AsyncClient, request: Request, stream: bool) -> dict[int, Any]:
    """Each choice's text, scores and finish reason. Raises unless the reply is whole."""
    path, body = request
    async with client.stream("POST", path, json=body | {"stream": stream}) as response:
        response.raise_for_status()
        events = [line.removeprefix("data: ") async for line in response.aiter_lines() if line]
    if stream and events.pop() != "[DONE]":
        raise ValueError("no [DONE]")
    choices: dict[int, Any] = {}
    for event in map(json.loads, events):
        if "error" in event:
            raise ValueError(event["error"]["message"])
        for choice in event["choices"]:
            text, scores, _ = choices.get(choice["index"], ("", [], None))
            text += (
                choice["text"] if "text" in choice else choice["delta" if stream else "message"]["content"]
            )
            scores += (choice["logprobs"] or {}).get("token_logprobs", [])
            choices[choice["index"]] = text, scores, choice["finish_reason"]
    return choices


def is_engine(pid: int) -> bool:
    """The server's other children check grammars, and end soon."""
    try:
        return b"xpu_llm.engine.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


class Soak:
    def __init__(self, client: httpx.AsyncClient, pid: int, seed: int) -> None:
        self.counts: Counter[str] = Counter(whole=0, left=0, cut=0, changed=0, kills=0, hangs=0, crowds=0)
        self.memory: list[int] = []
        self.planned_bytes = self.quiet_samples = 0
        self.waits: dict[str, tuple[float, float]] = {}  # beside each crowd, and after it
        self._client = client
        self._pid = pid
        self._random = random.Random(seed)

    async def run(self, seconds: float, users: int, fault_seconds: float) -> None:
        requests = [random_request(self._random) for _ in range(DISTINCT_REQUESTS)]
        cases = [(request, await ask(self._client, request, stream=False)) for request in requests]
        metrics = (await self._client.get("/metrics")).text
        self.planned_bytes = int(float(re.search(r"(?m)^xpu_llm:planned_memory_bytes.* (.*)", metrics)[1]))
        others = [asyncio.create_task(self._measure())]
        for crowd in heavy_clients.CROWDS:
            async with self._crowd(crowd):
                beside = await self._wait()
            self.waits[crowd.__name__] = beside, await self._wait()
        self.quiet_samples, end = len(self.memory), time.monotonic() + seconds
        others += [asyncio.create_task(self._disturb(fault_seconds)), asyncio.create_task(self._burden())]
        await asyncio.gather(*(self._user(cases, end) for _ in range(users)))
        for task in others:
            if not task.cancel():
                task.result()

    async def _user(self, cases: list[tuple[Request, dict[int, Any]]], end: float) -> None:
        while time.monotonic() < end:
            request, expected = self._random.choice(cases)
            patience = self._random.uniform(0, 4) if self._random.random() < LEAVING_SHARE else None
            try:
                reply = await asyncio.wait_for(
                    ask(self._client, request, self._random.random() < 0.8), patience
                )
                self.counts["whole" if reply == expected else "changed"] += 1
            except TimeoutError:
                self.counts["left"] += 1
            except (httpx.HTTPError, ValueError, IndexError) as error:
                self.counts["cut"] += 1
                print(f"cut: {error!r}", flush=True)
                await asyncio.sleep(1)

    @asynccontextmanager
    async def _crowd(self, crowd: Callable[[str], AbstractContextManager[Any]]) -> AsyncIterator[None]:
        with ExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, crowd(str(self._client.base_url)))
            yield
            await asyncio.sleep(CROWD_SECONDS)

    async def _wait(self) -> float:
        """For a short request's whole reply."""
        began = time.monotonic()
        await ask(self._client, SHORT, stream=False)
        return time.monotonic() - began

    async def _burden(self) -> None:
        for crowd in cycle(heavy_clients.CROWDS):
            async with self._crowd(crowd):
                self.counts["crowds"] += 1
            await asyncio.sleep(2 * CROWD_SECONDS)

    async def _disturb(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds * self._random.uniform(0.5, 1.5))
            # A restart may outlast the pause, and a server whose every start is killed gives up.
            while (await self._client.get("/health")).status_code != 200:
                await asyncio.sleep(0.2)
            kind, number = self._random.choice([("kills", signal.SIGKILL), ("hangs", signal.SIGSTOP)])
            for engine in filter(is_engine, children(self._pid)):
                os.kill(engine, number)
                self.counts[kind] += 1

    async def _measure(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            self.memory.append(used_bytes(self._pid))


async def soak(server: subprocess.Popen[bytes], log: Path, options: argparse.Namespace) -> Soak:
    while not (ready := re.search(r"Ready on (\S+)", log.read_text())):
        if server.poll() is not None:
            raise SystemExit(log.read_text())
        await asyncio.sleep(0.1)
    async with httpx.AsyncClient(base_url=ready[1], timeout=600, trust_env=False) as client:
        result = Soak(client, server.pid, options.seed)
        await result.run(60 * options.minutes, options.users, options.fault_seconds)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--users", type=int, default=12)
    parser.add_argument("--fault-seconds", type=float, default=30, help="between two faults, on average")
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()

    command = [sys.executable, "-m", "xpu_llm.serve", *SERVER_FLAGS, *flags]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            result = asyncio.run(soak(server, Path(file.name), options))
            log = Path(file.name).read_text()
        finally:
            server.kill()

    print(", ".join(f"{name} {count}" for name, count in result.counts.items()))
    if recoveries := [float(seconds) for seconds in re.findall(r"back after ([\d.]+) seconds", log)]:
        median, longest = statistics.median(recoveries), max(recoveries)
        print(f"{len(recoveries)} recoveries, from detection: median {median:.1f} s, longest {longest:.1f} s")
    for crowd, (beside, after) in result.waits.items():
        print(f"A short request takes {beside:.2f} s beside {crowd}, and {after:.2f} s after")
    samples, peak = result.memory[result.quiet_samples :], max(result.memory)
    length = len(samples) // 4
    medians = [statistics.median(samples[quarter * length :][:length]) for quarter in range(4)]
    print("Median memory by quarter, MiB:", ", ".join(f"{median / (1 << 20):.1f}" for median in medians))
    print(f"Peak {peak >> 20} MiB, planned {result.planned_bytes >> 20}")
    faulty = result.counts["cut"] or result.counts["changed"] or "Traceback" in log
    return 1 if faulty or peak > result.planned_bytes or medians[-1] - medians[1] > MOST_GROWTH_BYTES else 0


if __name__ == "__main__":
    sys.exit(main())
