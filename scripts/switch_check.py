"""Two models take turns under one limit, with requests to both at once, while engines are killed.

It fails if a reply is cut or changed, if the peak passes the limit, or if the server gathers open files.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import httpx
import psutil

from xpu_llm.base.sizes import MIB
from xpu_llm.platforms.host import held_bytes

LIMIT_BYTES = 900 * MIB
MODELS = {"small": "HuggingFaceTB/SmolLM2-135M-Instruct", "medium": "HuggingFaceTB/SmolLM2-360M-Instruct"}
COMMON = {"device": "cpu", "load-in-low-bit": "sym_int8", "max-model-len": 1024, "max-num-seqs": 2}
MOST_NEW_FILES = 16


def reply(url: str, model: str, seed: int) -> list[int]:
    body = {"model": model, "prompt": "Once upon a time", "max_tokens": 24, "seed": seed, "ignore_eos": True}
    body |= {"temperature": 1, "stream": True, "return_token_ids": True}
    response = httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=300)
    events = [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data: {")]
    if not (response.is_success and response.text.endswith("[DONE]\n\n")) or "error" in events[-1]:
        sys.exit(f"A stream was cut: {response.text[-300:]}")
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def check(server: psutil.Process, log: Path, switches: int, kill_seconds: float) -> None:
    while not (ready := re.search(r"Ready on (\S+)", log.read_text())):
        if server.status() == psutil.STATUS_ZOMBIE:
            sys.exit(log.read_text())
        time.sleep(0.1)
    done, peak, kills = threading.Event(), 0, {"loading": 0, "serving": 0}

    def loads() -> list[float]:
        return list(map(float, re.findall(r"Loaded \S+ in (\S+) seconds", log.read_text())))

    def ask(model: str, seed: int) -> int:
        expected, count = reply(ready[1], model, seed), 1
        while not done.is_set():
            if reply(ready[1], model, seed) != expected:
                sys.exit(f"A reply of {model} has changed.")
            count += 1
        return count

    def kill() -> None:
        """Half of the time it waits for an engine that serves."""
        rng = random.Random(0)
        while not done.wait(rng.uniform(0.5, 1.5) * kill_seconds):
            phase = min(kills, key=kills.get)
            while not done.wait(0.05):
                listed = httpx.get(f"{ready[1]}/v1/models", trust_env=False).json()["data"]
                state = "loading" if phase == "loading" else "loaded"
                if state in (model["status"]["value"] for model in listed) and (ranks := server.children()):
                    with suppress(psutil.NoSuchProcess):
                        ranks[0].kill()
                        kills[phase] += 1
                    break

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask, model, seed) for model in MODELS for seed in range(2)]
        killer, files = pool.submit(kill), None
        try:
            while (count := len(loads())) <= switches and not any(client.done() for client in clients):
                files = files or (server.num_fds() if count >= 2 else None)
                peak = max(peak, held_bytes(server.pid))
                time.sleep(0.05)
        finally:
            done.set()
        replies, _ = sum(client.result() for client in clients), killer.result()
    print(
        f"{len(loads()) - 1} switches, in a median of {median(loads()):.1f} s. {replies} whole replies. "
        f"Kills: {kills}. Peak: {peak // MIB} of {LIMIT_BYTES // MIB} MiB."
    )
    if peak > LIMIT_BYTES or server.num_fds() > files + MOST_NEW_FILES:
        sys.exit(f"The peak is above the limit, or open files grew from {files} to {server.num_fds()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--switches", type=int, default=100)
    parser.add_argument("--kill-seconds", type=float, default=15, help="between kills, on average")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        models = [{"model": model, "served-model-name": name} for name, model in MODELS.items()]
        settings = COMMON | {"memory-limit": LIMIT_BYTES, "port": 0, "models": models}
        (path := Path(folder, "models.yaml")).write_text(json.dumps(settings))
        command = [sys.executable, "-m", "xpu_llm.serve", "--config", path, "--disable-log-requests"]
        with subprocess.Popen(command, stdout=output, stderr=output) as server:
            try:
                check(psutil.Process(server.pid), log, options.switches, options.kill_seconds)
            finally:
                server.kill()


if __name__ == "__main__":
    main()
