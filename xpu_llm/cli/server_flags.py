"""The flags of the HTTP server."""

import argparse
import json
import os
import re

from xpu_llm.cli.parser import Parser, number, whole_number


def _origins(text: str) -> str:
    """From vLLM's JSON list, or names with commas between; to the latter."""
    try:
        origins = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    except ValueError:
        origins = [text]
    cleaned = [str(origin).strip().rstrip("/").lower() for origin in origins]
    if wrong := [
        origin for origin in cleaned if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/,\s]+", origin)
    ]:
        raise argparse.ArgumentTypeError(
            f"{wrong[0]!r} is neither * nor an origin such as http://localhost:3000."
        )
    return ",".join(cleaned)


def _hosts(text: str) -> str:
    """Like the origins."""
    try:
        hosts = json.loads(text) if text.lstrip().startswith('["') else text.split(",")
    except ValueError:
        hosts = [text]
    cleaned = [str(host).strip().lower() for host in hosts]
    if wrong := [host for host in cleaned if not re.fullmatch(r"\*|(\*\.)?[\w.-]+(:[0-9]+)?", host)]:
        raise argparse.ArgumentTypeError(f"{wrong[0]!r} is neither * nor a name such as llm.example.org.")
    return ",".join(cleaned)


def add_server_flags(parser: Parser) -> None:
    flag = parser.add_argument_group("server").add_argument
    flag("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    flag("--port", type=whole_number(0, 65535), default=8000, help="default: 8000; 0 takes a free one")
    flag("--api-key", default=os.environ.get("XPU_LLM_API_KEY"), help="default: $XPU_LLM_API_KEY, or none")
    flag(
        "--allowed-origins",
        type=_origins,
        metavar="ORIGINS",
        help="web pages that may call it (default: none)",
    )
    flag(
        "--allowed-hosts",
        type=_hosts,
        metavar="NAMES",
        help="under which it answers, beside localhost and addresses (default: none on loopback, else any)",
    )
    flag("--disable-log-requests", action="store_true", help="log only the requests that fail")
    flag(
        "--shutdown-timeout",
        type=number(0, 1e9, may_be_lowest=True),
        default=5,
        metavar="SECONDS",
        help="for open requests to finish after SIGTERM (default: 5)",
    )
