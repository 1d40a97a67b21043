"""Joins the Ray cluster that is running, or starts one that stays within this machine."""

import fcntl
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB

_SMALLEST_OBJECT_STORE_BYTES = 80 * MIB  # only messages go through it


def join_or_start(ranks: int) -> bool:
    """Whether it started one."""
    try:
        ray.init(address="auto", logging_level=logging.ERROR)
        return False
    except ConnectionError as error:
        if address := os.environ.get("RAY_ADDRESS"):
            raise InputError(f"The Ray cluster at {address} (RAY_ADDRESS) does not answer: {error}") from None
    # Despite its name, this is what keeps Ray's services on the loopback address.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    with _without_api_server():
        ray.init(
            address="local",
            num_cpus=ranks,
            num_gpus=0,  # GPUs are shared out as they are without Ray
            include_dashboard=False,
            object_store_memory=_SMALLEST_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )
    # Were we killed, Ray's agents would spend a minute on reporting that to their dead head.
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            for agent in child.children() if child.name() == "raylet" else ():
                _end_with_this_process(agent.pid)
    return True


def _end_with_this_process(pid: int) -> None:
    """Whichever end of a pipe closes first, the kernel signals the owner of the other."""
    for end in os.pipe():
        fcntl.fcntl(end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


@contextmanager
def _without_api_server() -> Iterator[None]:
    """Even with the dashboard and usage reports off, it asks the clouds' metadata services where it runs."""
    node: Any = Node
    start, node.start_api_server = node.start_api_server, lambda *arguments, **named: None
    try:
        yield
    finally:
        node.start_api_server = start
