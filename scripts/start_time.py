"""Seconds from the command to the first answer, or with --switch those that a switch of models takes.

All flags but --cold, --runs and --switch go to the server.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx


@contextmanager
def serving(flags: list[str]) -> Iterator[str]:
    """Gives its address."""
    command = [sys.executable, "-m", "xpu_llm.serve", *flags, "--port", "0", "--disable-log-requests"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"Ready on (\S+)", line) for line in server.stdout)
            if not (ready := next(filter(None, found), None)):
                raise SystemExit("The server did not start.")
            yield ready[1]
        finally:
            server.terminate()


def ask(client: httpx.Client, address: str, **fields: str) -> None:
    body = {"prompt": "Hello", "max_tokens": 1, **fields}
    client.post(f"{address}/v1/completions", json=body).raise_for_status()


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def summary(runs: list[float]) -> str:
    return f"Median {median(runs):.1f} s of " + " ".join(f"{seconds:.1f}" for seconds in runs)


def time_starts(client: httpx.Client, flags: list[str], count: int, cold: list[Path]) -> None:
    runs = []
    for _ in range(count):
        drop_from_page_cache(cold)
        started = time.monotonic()
        with serving(flags) as address:
            ask(client, address)
            runs.append(time.monotonic() - started)
    print(summary(runs))


def time_switches(client: httpx.Client, flags: list[str], count: int, cold: list[Path]) -> None:
    """The models are asked in turn. The first round fills the cache, and is shown apart."""
    with serving(flags) as address:

        def states() -> dict[str, str]:
            listed = client.get(f"{address}/v1/models").json()["data"]
            return {model["id"]: model.get("status", {}).get("value") for model in listed}

        runs: dict[str, list[float]] = {name: [] for name in states()}
        for name in [*runs] * (1 + count):
            if states()[name] != "unloaded":
                raise SystemExit(f"{name} stays loaded. List two models, with a --memory-limit for one.")
            drop_from_page_cache(cold)
            started = time.monotonic()
            ask(client, address, model=name)
            runs[name].append(time.monotonic() - started)
    for name, (first, *later) in runs.items():
        print(f"{name}: {summary(later)}, after a first load of {first:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--cold",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="dropped from the page cache before each run",
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--switch", action="store_true", help="among the models of the server's --config")
    options, flags = parser.parse_known_args()
    with httpx.Client(trust_env=False, timeout=None) as client:
        (time_switches if options.switch else time_starts)(client, flags, options.runs, options.cold)


if __name__ == "__main__":
    main()
