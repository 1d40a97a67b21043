"""A real server process on a free loopback port."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil

SERVE = (sys.executable, "-m", "xpu_llm.serve")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        self.peak_bytes = 0

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def measure(self):
        """Notes the sum of Pss_Anon and Pss_Shmem over the server's processes."""
        total = 0
        parent = psutil.Process(self.process.pid)
        for process in (parent, *parent.children(recursive=True)):
            try:
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            except OSError:  # it has just ended
                continue
            total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
        self.peak_bytes = max(self.peak_bytes, total)
        return total

    def wait_until_ready(self, seconds):
        def ready():
            assert self.process.poll() is None, self.log
            self.measure()
            return re.search(r"Ready on (\S+)", self.log)

        self.url = wait_for(ready, seconds)[1]
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)


@contextmanager
def serving(*flags, command=SERVE, cwd=None, start_seconds=300):
    with tempfile.NamedTemporaryFile() as log:
        words = [*map(str, command), *map(str, flags), "--port", "0"]
        process = subprocess.Popen(words, stdout=log, stderr=subprocess.STDOUT, cwd=cwd)
        try:
            server = Server(process, Path(log.name))
            server.wait_until_ready(start_seconds)
            with server.http, server.client:
                yield server
        finally:
            process.kill()
            process.wait()


def failed_start(*flags):
    result = subprocess.run(
        [*SERVE, "--port", "0", *map(str, flags)], capture_output=True, text=True, timeout=120
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode, result.stderr
