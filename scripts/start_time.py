"""Seconds from the command to the first answer. All flags but --cold and --runs go to the server."""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import httpx


def seconds_to_answer(flags: list[str]) -> float:
    with httpx.Client(trust_env=False, timeout=None) as client:
        started = time.monotonic()
        command = [sys.executable, "-m", "xpu_llm.serve", *flags, "--port", "0", "--disable-log-requests"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                for line in server.stdout:
                    if ready := re.search(r"Ready on (\S+)", line):
                        body = {"prompt": "Hello", "max_tokens": 1}
                        client.post(f"{ready[1]}/v1/completions", json=body).raise_for_status()
                        return time.monotonic() - started
                raise SystemExit("The server did not start.")
            finally:
                server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--cold", type=Path, metavar="FILE", help="dropped from the page cache before each run"
    )
    parser.add_argument("--runs", type=int, default=5)
    options, flags = parser.parse_known_args()
    runs = []
    for _ in range(options.runs):
        if options.cold:
            with options.cold.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        runs.append(seconds_to_answer(flags))
    print(f"Median {median(runs):.1f} s of", *(f"{seconds:.1f}" for seconds in runs))


if __name__ == "__main__":
    main()
