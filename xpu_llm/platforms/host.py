"""The memory and the cores that this process may use, containers' limits included."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def available_memory_bytes(root: Path = ROOT) -> int:
    available = _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file in (
            ("memory.max", "memory.current"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        ):
            if (limit := _numbers(group / limit_file)) and (usage := _numbers(group / usage_file)):
                # Usage includes cached files, which the kernel gives up on demand.
                stat = _table(group / "memory.stat")
                cached = sum(
                    stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file")
                )
                available = min(available, limit[0] - usage[0] + cached)
    return max(available, 0)


def held_bytes(pid: int) -> int:
    """Pss_Anon and Pss_Shmem of a process and its descendants. One that has ended holds nothing."""
    folder = ROOT / "proc" / str(pid)
    own = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", read_text(folder / "smaps_rollup"))
    try:
        children = [child for file in folder.glob("task/*/children") for child in _numbers(file)]
    except OSError:
        children = []
    return 1024 * sum(map(int, own)) + sum(map(held_bytes, children))


def out_of_memory_kills(root: Path = ROOT) -> int:
    """How many processes the kernel has killed for their memory: in this control group, or else at all."""
    names = ("memory.events", "memory.oom_control")
    files = (group / name for group in _control_groups(root, "memory") for name in names)
    tables = map(_table, (*files, root / "proc/vmstat"))
    return next((table["oom_kill"] for table in tables if "oom_kill" in table), 0)


def in_container(root: Path = ROOT) -> bool:
    marked = any((root / name).exists() for name in (".dockerenv", "run/.containerenv"))
    return marked or "KUBERNETES_SERVICE_HOST" in os.environ


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores: a second thread on one core shares its multipliers and its memory reads."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = read_text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings or str(cpu))
    count = len(cores)
    for group in _control_groups(root, "cpu"):
        share = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(share) == 2:  # an unlimited group has only a period
            count = min(count, math.ceil(share[0] / share[1]))
    return count


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, under cgroup v1 and v2."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for group in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in read_text(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, read_text(path).splitlines())}
