"""A Ray cluster of two nodes, each in a network namespace that has a cable to the other and nothing else."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

from tests.serving.test_field_cases import BODIES, read_all, results
from tests.support.servers import serving

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
_CLONE_NEWNET = 0x40000000


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


class Node:
    def __init__(self, address, folder):
        self.name, self._address, self._folder = f"xpu-llm-{os.getpid()}-{address[-1]}", address, folder
        # Given this file, Ray does not ask the clouds' metadata services where it runs.
        open(f"{folder}/ray_bootstrap_config.yaml", "w").close()
        self.env = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "disabled",
            "RAY_TMPDIR": folder,
        }
        ip(f"netns add {self.name}")

    def start(self):
        ip(f"-n {self.name} address replace {self._address}/24 dev cable")
        for link in ("lo", "cable"):
            ip(f"-n {self.name} link set {link} up")
        role = "--head --include-dashboard false" if self._address == HEAD else f"--address {HEAD}:6379"
        words = f"start {role} --node-ip-address {self._address} --num-cpus 1 --object-store-memory 80000000"
        command = [
            "ip",
            "netns",
            "exec",
            self.name,
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            *words.split(),
        ]
        with open(f"{self._folder}/log", "w+") as log:
            done = subprocess.run(command, env=self.env | {"HOME": self._folder}, stdout=log, stderr=log)
            assert done.returncode == 0, (log.seek(0), log.read())

    def lose(self):
        """The cable first, so that the other node is told nothing. All that runs there is this test's."""
        with contextlib.suppress(subprocess.CalledProcessError):
            ip(f"-n {self.name} link set cable down")
        for pid in ip(f"netns pids {self.name}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL) if int(pid) != os.getpid() else None

    @contextlib.contextmanager
    def entered(self):
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as outside, open(f"/run/netns/{self.name}") as inside:
            assert setns(inside.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                setns(outside.fileno(), _CLONE_NEWNET)


@pytest.fixture
def nodes():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    with contextlib.ExitStack() as stack:
        made = []
        for address in (HEAD, OTHER):  # in short folders, since Ray puts sockets there
            made.append(node := Node(address, stack.enter_context(tempfile.TemporaryDirectory())))
            stack.callback(ip, f"netns delete {node.name}")
            stack.callback(node.lose)
        ip(f"link add cable netns {made[0].name} type veth peer name cable netns {made[1].name}")
        yield made


@pytest.mark.slow
def test_a_node_is_lost_and_brought_back(nodes, small_model):
    head, other = nodes
    flags = small_model, "--dtype", "float32", "--max-model-len", 128, "--step-timeout", 5
    bodies = [body for body in BODIES if body["temperature"] == 0]
    head.start()
    other.start()

    def lose_and_bring_back():
        other.lose()
        server.wait_for_health("restarting")
        other.start()

    with head.entered():
        with serving(*flags) as server:
            on_one_rank = results(read_all(server, bodies=bodies))
        on_ray = "-tp", 2, "--distributed-executor-backend", "ray"
        with serving(*flags, *on_ray, env=head.env | {"RAY_ADDRESS": f"{HEAD}:6379"}) as server:
            assert results(read_all(server, lose_and_bring_back, bodies=bodies)) == on_one_rank
            assert f"Rank 1 on {OTHER} is out of reach" in server.log
            assert "The engine is back" in server.log
