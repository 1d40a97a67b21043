"""What a step costs apart from the model: a real server with an idle backend, and many streams."""

import argparse
import asyncio
import os
import re
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import aiohttp
import psutil
from real_shapes import TOKENIZER, dummy_flags
from servers import OURS

TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 49152}


async def streams(url: str, options: argparse.Namespace) -> None:
    async def stream(index: int) -> None:
        body = {"prompt": [100 + index] * options.prompt_tokens, "max_tokens": options.reply_tokens}
        body |= {"stream": True, "ignore_eos": True, "temperature": options.temperature}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            if b'"finish_reason":"length"' not in await response.read():
                raise RuntimeError("A stream was cut.")

    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(url, **unlimited) as session:
        await asyncio.gather(*map(stream, range(options.requests)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--reply-tokens", type=int, default=1536)
    parser.add_argument("--temperature", type=float, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [*OURS, "--device", "cpu", "--backend", "idle"]
        command += dummy_flags(Path(folder), "Qwen2.5-7B", TOKENIZER, **TINY)
        command += ["--max-num-seqs", options.requests, "--max-num-batched-tokens", 32 * options.requests]
        command += ["--max-model-len", options.prompt_tokens + options.reply_tokens]
        command += ["--disable-log-requests", "--port", 0]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).with_name("idle_backend"))}
        with subprocess.Popen(
            map(str, command), stdout=subprocess.PIPE, text=True, env=environment
        ) as server:
            try:
                url = next(
                    ready[1] for line in server.stdout if (ready := re.search(r"Ready on (\S+)", line))
                )
                before = sum(psutil.Process(server.pid).cpu_times()[:2])
                asyncio.run(streams(url, options))
                server_seconds = sum(psutil.Process(server.pid).cpu_times()[:2]) - before
            finally:
                server.terminate()
            steps = [float(found) for found in re.findall(r"step seconds (\S+)", server.stdout.read())]
    if not steps:
        raise SystemExit("The requests never ran all at once. Raise --reply-tokens.")
    print(f"Engine process: {1e3 * median(steps):.2f} ms a step, at most {1e3 * max(steps):.2f}.")
    print(f"Server process: {1e3 * server_seconds / options.reply_tokens:.2f} ms a step.")


if __name__ == "__main__":
    main()
