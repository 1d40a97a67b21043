import os

import pytest

from xpu_llm.base.sizes import GIB
from xpu_llm.platforms.host import available_memory_bytes, out_of_memory_kills, usable_cores

MEMINFO = {"proc/meminfo": f"MemTotal: {16 << 20} kB\nMemAvailable: {8 << 20} kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": 4 * GIB,
    "sys/fs/cgroup/pod/memory.current": 2 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\ninactive_file {GIB}\n",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "5:memory:/docker/x\n4:cpu,cpuacct:/docker/x\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GIB}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 250000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
}
SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))


@pytest.mark.parametrize(
    ("files", "gibibytes", "cores"), [({}, 8, 8), (SIBLINGS, 8, 4), (VERSION_2, 3, 3), (VERSION_1, 3, 3)]
)
def test_limits_of_the_machine_and_its_containers(tmp_path, monkeypatch, files, gibibytes, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    write(tmp_path, MEMINFO | files)
    assert (available_memory_bytes(tmp_path), usable_cores(tmp_path)) == (gibibytes * GIB, cores)


@pytest.mark.parametrize(
    ("files", "kills"),
    [
        ({}, 7),
        (VERSION_2 | {"sys/fs/cgroup/pod/app/memory.events": "oom 3\noom_kill 2\n"}, 2),
        (VERSION_1 | {"sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 1\n"}, 1),
    ],
)
def test_kills_for_memory_are_counted_in_the_nearest_group(tmp_path, files, kills):
    write(tmp_path, {"proc/vmstat": "pgfault 9\noom_kill 7\n"} | files)
    assert out_of_memory_kills(tmp_path) == kills
