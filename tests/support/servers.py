"""A real server process on a free loopback port."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil

SERVE = (sys.executable, "-m", "xpu_llm.serve")
ON_THE_CPU = ("--device", "cpu")  # whatever the machine has; a later flag overrides it
# On the `tiny` model this would run for many minutes.
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 400_000, "ignore_eos": True}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def last_error(lines):
    """The message of the error event with which a stream ends."""
    *_, error, done = (line.removeprefix("data: ") for line in lines if line)
    assert done == "[DONE]"
    return json.loads(error)["error"]["message"]


def _is_rank(process):
    with suppress(psutil.NoSuchProcess):  # it has just ended
        return "xpu_llm.engine.worker" in process.cmdline()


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

    @property
    def ranks(self):
        """In order, if they are its own children."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        return sorted(filter(_is_rank, family), key=lambda p: p.pid)

    def connect(self, body, *headers):
        """Sends a completion request on a bare socket, of which nothing is read."""
        url, content = httpx.URL(self.url), json.dumps(body)
        head = [
            "POST /v1/completions HTTP/1.1",
            f"Host: {url.host}",
            "Content-Type: application/json",
            *headers,
        ]
        connection = socket.create_connection((url.host, url.port))
        connection.sendall("\r\n".join([*head, f"Content-Length: {len(content)}", "", content]).encode())
        return connection

    def kill_engine(self):
        self.engine.kill()
        self.wait_for_health("restarting")

    def wait_for_health(self, words):
        def shown():
            response = self.http.get("/health")
            if words == "ok":
                return response.status_code == 200
            return response.status_code == 503 and words in response.text

        wait_for(shown)

    def wait_for_log(self, words, times=1):
        wait_for(lambda: self.log.count(words) == times, 30)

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
def serving(*flags, command=SERVE, cwd=None, env=None, start_seconds=300):
    with tempfile.NamedTemporaryFile() as log:
        words = [*map(str, command), *ON_THE_CPU, *map(str, flags), "--port", "0"]
        process = subprocess.Popen(words, stdout=log, stderr=subprocess.STDOUT, cwd=cwd, env=env)
        try:
            server = Server(process, Path(log.name))
            server.wait_until_ready(start_seconds)
            with server.http, server.client:
                yield server
        finally:
            process.kill()
            process.wait()


def failed_start(*flags, env=None):
    result = subprocess.run(
        [*SERVE, *ON_THE_CPU, "--port", "0", *map(str, flags)],
        capture_output=True,
        text=True,
        timeout=120,
        env=env,
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode, result.stderr
