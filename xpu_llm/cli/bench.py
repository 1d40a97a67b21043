"""xpu-llm bench: five workloads against a server, beside a peer's figures and the memory's limit."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from xpu_llm.bench.comparison import Result, compare
from xpu_llm.bench.endpoint import Endpoint
from xpu_llm.bench.read_speed import read_bytes_per_second
from xpu_llm.bench.workloads import WORKLOADS
from xpu_llm.cli.parser import Parser, argument_type
from xpu_llm.launch.settings.checks import one_of, whole_number


def run(words: Sequence[str]) -> int:
    by_name = {workload.name.replace(" ", "-"): workload for workload in WORKLOADS}
    parser = Parser(prog="xpu-llm bench", description="Measures servers that are already running.")
    flag = parser.add_argument
    flag("url_argument", nargs="?", metavar="URL", help="the same as --url")
    flag("--url", help="the server to measure (default: http://127.0.0.1:8000)")
    flag(
        "--peer-url", action="append", default=[], help="a server to compare with; of several the best counts"
    )
    flag(
        "--workload",
        action="append",
        type=argument_type(one_of(by_name)),
        help=f"{', '.join(by_name)} (default: all)",
    )
    flag(
        "--runs",
        type=argument_type(whole_number(1)),
        default=3,
        help="the median of so many counts (default: 3)",
    )
    flag("--model", help="default: the first that each server lists")
    flag("--api-key", help="for the server at --url")
    flag("--peer-api-key", help="for the peers")
    flag(
        "--vocab-size",
        type=argument_type(whole_number(32)),
        default=32000,
        help="prompts use ids below this (default: 32000)",
    )
    flag("--json", action="store_true", help="print JSON, with every run")
    options = parser.parse(words)

    ours = Endpoint(
        options.url or options.url_argument or "http://127.0.0.1:8000", options.api_key, options.model
    )
    peers = [Endpoint(url, options.peer_api_key, options.model) for url in options.peer_url]
    on_gpu = (device := ours.gpu.get("device", "cpu")) != "cpu"
    measure = (lambda: ours.gpu.get("device_bytes_per_second")) if on_gpu else read_bytes_per_second
    workloads = list(dict.fromkeys(options.workload or WORKLOADS))
    results, read_speed = compare(
        ours, peers, workloads, options.runs, options.vocab_size, measure, _progress
    )
    if options.json:
        print(
            json.dumps(
                {"read_bytes_per_second": read_speed, "workloads": list(map(asdict, results))}, indent=1
            )
        )
    else:
        Console().print(_table(results))
        reader = f"The {device} is rated at" if on_gpu else "This machine reads"
        speed = f" {reader} {read_speed / 1e9:.1f} GB/s." if read_speed else ""
        print(f"Tokens a second, median of {options.runs}.{speed}")
    return 0


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _table(results: Sequence[Result]) -> Table:
    table = Table("workload", box=box.SIMPLE_HEAD)
    for heading in ("ours", "peer", "ratio", "read limit"):
        table.add_column(heading, justify="right")
    for result in results:
        table.add_row(
            result.workload,
            f"{result.ours:.1f}",
            "" if result.peer is None else f"{result.peer:.1f}",
            "" if result.ratio is None else f"{result.ratio:.2f}x",
            "" if result.read_limit is None else f"{result.read_limit:.1f}",
        )
    return table
