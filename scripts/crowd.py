"""Against a running server: how long a long prompt pauses other streams, and whether a crowd is served."""

import argparse
import asyncio
import json
import random
import time
from itertools import pairwise

import aiohttp


async def token_times(session: aiohttp.ClientSession, prompt: int, reply: int, times: list[float]) -> None:
    """Raises unless the stream is whole."""
    body = {"prompt": random.choices(range(100, 30_000), k=prompt), "max_tokens": reply}
    body |= {"stream": True, "ignore_eos": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                (choice,) = json.loads(line[5:])["choices"]
                times.append(time.monotonic())
    if (len(times), choice["finish_reason"]) != (reply, "length"):
        raise RuntimeError(f"A stream ended after {len(times)} of {reply} tokens.")


async def long_prompt(session: aiohttp.ClientSession, tokens: int) -> None:
    others: list[list[float]] = [[] for _ in range(4)]
    streams = [asyncio.create_task(token_times(session, 32, 400, times)) for times in others]
    while not all(others) and not any(stream.done() for stream in streams):
        await asyncio.sleep(0.01)
    sent, answered = time.monotonic(), []
    await token_times(session, tokens, 1, answered)
    await asyncio.gather(*streams)
    took = answered[0] - sent
    pause = max(later - earlier for times in others for earlier, later in pairwise(times))
    print(f"{tokens} tokens took {took:.1f} s. Longest pause: {pause:.2f} s, or {pause / took:.0%}.")


async def crowd(session: aiohttp.ClientSession, streams: int) -> None:
    started, slowest = time.monotonic(), 0.0
    everyone = asyncio.gather(*(token_times(session, 64, 32, []) for _ in range(streams)))
    while not (await asyncio.wait([everyone], timeout=0.1))[0]:
        asked = time.monotonic()
        async with session.get("/health", raise_for_status=True):
            slowest = max(slowest, time.monotonic() - asked)
    await everyone
    took = time.monotonic() - started
    print(f"{streams} streams finished in {took:.0f} s. /health took up to {slowest:.2f} s.")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--prompt-tokens", type=int, default=3500, help="0 leaves that part out")
    parser.add_argument("--streams", type=int, default=512, help="0 leaves that part out")
    options = parser.parse_args()
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(options.url, **unlimited) as session:
        if options.prompt_tokens:
            await long_prompt(session, options.prompt_tokens)
        if options.streams:
            await crowd(session, options.streams)


if __name__ == "__main__":
    asyncio.run(main())
