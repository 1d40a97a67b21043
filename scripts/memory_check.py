"""Serves random configurations under the worst load that each admits, and sets the peak beside the plan.

The load is a full batch of distinct full-length prompts, all sampling with top-p under a JSON schema, with
a full queue behind it and costly bodies beside it. The peak is the largest sum of Pss_Anon and Pss_Shmem over
the server's processes, from its start on. On an NVIDIA GPU it is what the driver reports for them. Other
flags go to the server.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import heavy_clients
import httpx
from real_shapes import TOKENIZER, TOKENIZER_VOCABULARY, dummy_flags

from xpu_llm.base.run import DEFAULT_QUEUED_REQUESTS, QUEUED_TOKENS_PER_REQUEST

# Each model with the most prompt tokens that a run may take, to keep its time in bounds.
MODELS = {"135M": 12288, "360M": 6144, "1.7B": 2048}
# With random weights: their shape, and how many of its layers.
DUMMIES = {
    "windowed": ("gemma-3-1b", 12),
    "experts": ("Qwen3-30B-A3B", 2),
    "hybrid": ("Qwen3.5-0.8B", 8),
    "gemma4": ("gemma-4-26B-A4B", 6),
    "gpt-oss": ("gpt-oss-20b", 2),
    "devstral": ("Devstral-Small-2-24B", 1),
    "latent": ("GLM-4.7-Flash", 3),
    "mamba": ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 6),
    "convolution": ("LFM2-8B-A1B", 3),
    "glm4": ("GLM-4-9B-0414", 2),
}
MODELS |= dict.fromkeys(DUMMIES, 4096)
LEAST_SHARE = 0.93
REPLY_TOKENS = 8
FORKED_WITHOUT_EXEC = 0x40  # among the flags of /proc/PID/stat
# As large as the plan's allowance for one request, and never complete within a reply.
SCHEMA = {
    "type": "object",
    "properties": {f"field_{index}": {"type": "string"} for index in range(16)},
    "required": [f"field_{index}" for index in range(16)],
}


def random_flags(generator: random.Random, model: str) -> list[str]:
    most_tokens, least_context = MODELS[model], 1000 if model == "windowed" else 0
    context = generator.choice(
        [size for size in (128, 256, 512, 1000, 2048, 4096) if least_context <= size <= most_tokens // 2]
    )
    sequences = generator.randint(2, min(64, most_tokens // context))
    values = {
        "--load-in-low-bit": generator.choice(["rot4", "sym_int4", "sym_int8", "bfloat16", "float32"]),
        "--max-model-len": context,
        "--max-num-seqs": sequences,
        "--max-num-batched-tokens": generator.choice([32, 256, 1000, 4096]),
        "--block-size": generator.choice([16, 32, 64]),
    }
    if generator.random() < 0.3:  # too small for the batch, so that requests wait
        values["--num-gpu-blocks-override"] = (context + 63) // values["--block-size"] * (sequences // 2)
    return [str(word) for pair in values.items() for word in pair]


def children(pid: int) -> list[int]:
    return [
        int(child)
        for file in Path(f"/proc/{pid}/task").glob("*/children")
        for child in file.read_text().split()
    ]


def used_bytes(pid: int) -> int:
    try:
        # Until it runs its own program, a child such as Triton's assembler shows its parent's memory.
        if int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6]) & FORKED_WITHOUT_EXEC:
            return 0
        own = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        return 1024 * sum(map(int, own)) + sum(map(used_bytes, children(pid)))
    except (FileNotFoundError, ProcessLookupError):  # it has just ended
        return 0


def gpu_bytes(pid: int) -> int:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    mebibytes = dict(map(int, line.split(",")) for line in lines)
    return sum(mebibytes.get(child, 0) for child in children(pid)) << 20


def load(log: Path, context: int, sequences: int) -> None:
    while not (ready := re.search(r"Ready on (\S+)", log.read_text())):
        time.sleep(0.1)

    def body(seed: int, length: int) -> dict:
        prompt = random.Random(seed).choices(range(100, 40_000), k=length - REPLY_TOKENS)
        return {
            "prompt": prompt,
            "max_tokens": REPLY_TOKENS,
            "temperature": 1,
            "top_p": 0.9,
            "ignore_eos": True,
            "structured_outputs": {"json": SCHEMA},
        }

    with (
        httpx.Client(base_url=ready[1], timeout=3600, trust_env=False) as client,
        ThreadPoolExecutor(sequences) as pool,
        ExitStack() as queue,
    ):
        question = {"name": "Qwen/Qwen3.6-35B-A3B", "card": "arc-b580", "cards": 8}
        client.post("/page/plan", json=question).raise_for_status()  # the planner's caches stay
        batch = [
            pool.submit(client.post, "/v1/completions", json=body(seed, context)) for seed in range(sequences)
        ]
        time.sleep(1)  # so that the batch comes first
        for seed in range(DEFAULT_QUEUED_REQUESTS):
            waiting = queue.enter_context(closing(HTTPConnection(client.base_url.host, client.base_url.port)))
            content = json.dumps(body(-1 - seed, min(context, QUEUED_TOKENS_PER_REQUEST)) | {"stream": True})
            waiting.request("POST", "/v1/completions", content, {"Content-Type": "application/json"})
        with heavy_clients.costly_bodies(ready[1]) as costly:
            for connection in costly:
                connection.recv(1)
        for reply in batch:
            reply.result().raise_for_status()


def measure(flags: list[str], on_gpu: bool) -> tuple[dict, int, int]:
    """The plan, and the peaks of the device and of the host."""
    command = [sys.executable, "-m", "xpu_llm.serve", *flags, "--port", "0", "--disable-log-requests"]
    planning = [
        sys.executable,
        "-c",
        "import xpu_llm.cli.main as m; exit(m.main())",
        "plan",
        *flags,
        "--json",
    ]
    plan = json.loads(subprocess.run(planning, stdout=subprocess.PIPE, check=True).stdout)
    gpu = host = 0
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log) as server:
        try:
            loading = ThreadPoolExecutor(1).submit(
                load, Path(log.name), plan["max_model_len"], plan["max_num_seqs"]
            )
            while not loading.done():
                if server.poll() is not None:
                    Path(log.name).unlink()  # ends the thread that waits for it
                    raise SystemExit(f"The server ended with status {server.returncode}.")
                host = max(host, used_bytes(server.pid))
                gpu = max(gpu, gpu_bytes(server.pid)) if on_gpu else 0
                time.sleep(0.02)
            loading.result()
            host = max(host, used_bytes(server.pid))
            return plan, gpu if on_gpu else host, host
        finally:
            server.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="of the models with random weights")
    options, server_flags = parser.parse_known_args()

    generator, failures = random.Random(options.seed), 0
    print("| Model | Format | Context | Requests | Step | KV tokens | Plan, MiB | Peak, MiB | Share |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for index in range(options.count):
        model = options.models[index % len(options.models)]
        with tempfile.TemporaryDirectory() as folder:
            flags = [f"HuggingFaceTB/SmolLM2-{model}-Instruct"]
            if model in DUMMIES:
                shape, layers = DUMMIES[model]
                flags = dummy_flags(
                    Path(folder),
                    shape,
                    options.tokenizer,
                    num_hidden_layers=layers,
                    vocab_size=TOKENIZER_VOCABULARY,
                )
            flags += ["--device", options.device, *random_flags(generator, model), *server_flags]
            plan, peak, host_peak = measure(flags, options.device != "cpu")
        planned = plan["per_device"]["peak_bytes"]
        failures += not LEAST_SHARE * planned <= peak <= planned or host_peak > plan["host"]["peak_bytes"]
        sizes = (
            plan[key]
            for key in ("format", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_tokens")
        )
        cells = (model, *sizes, planned >> 20, peak >> 20, f"{peak / planned:.1%}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        if options.device != "cpu":
            print(
                f"The host held {host_peak >> 20} of {plan['host']['peak_bytes'] >> 20} MiB.", file=sys.stderr
            )
    print(f"\n{failures} of {options.count} peaks are above the plan or below {LEAST_SHARE:.0%} of it.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
