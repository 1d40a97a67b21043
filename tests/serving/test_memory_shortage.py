"""Another program takes the memory. The server reads the kernel's figures from a folder of the test's."""

import signal
import sys

import pytest

from tests.support.servers import ENDLESS, last_error, serving
from xpu_llm.base.sizes import GIB, MIB

SERVE_UNDER_ROOT = """
import pathlib, sys
from xpu_llm.cli.main import main
from xpu_llm.platforms import host
for reader in (host.available_memory_bytes, host.out_of_memory_kills):
    reader.__defaults__ = (pathlib.Path(sys.argv[1]),)
sys.exit(main(["serve", *sys.argv[2:]]))
"""


class Machine:
    def __init__(self, root):
        self.command = (sys.executable, "-c", SERVE_UNDER_ROOT, root)
        self._proc = root / "proc"
        self._proc.mkdir()
        self.set(16 * GIB)

    def set(self, available_bytes, kills=0):
        for name, line in (
            ("meminfo", f"MemAvailable: {available_bytes >> 10} kB"),
            ("vmstat", f"oom_kill {kills}"),
        ):
            (self._proc / "new").write_text(line)
            (self._proc / "new").rename(self._proc / name)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.slow
def test_a_restart_plans_for_what_is_free_and_later_grows_back(tiny, machine):
    def context():
        return server.client.models.list().data[0].max_model_len

    # A second tier would give its memory up, and so save the context.
    with serving(*tiny, "--kv-offloading-size", 0, command=machine.command) as server:
        full, body = context(), ENDLESS | {"max_tokens": 2000, "seed": 1, "return_token_ids": True}
        expected = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        request = ENDLESS | {"seed": 1, "stream": True}
        with server.client.completions.create(model="", prompt="", stream=True, extra_body=request) as chunks:
            text = next(chunks).choices[0].text
            machine.set(600 * MIB, kills=1)
            server.kill_engine()
            server.wait_for_health("ok")
            while len(text) < len(expected):
                text += next(chunks).choices[0].text
        assert text.startswith(expected)
        server.wait_for_log("The system ran out of memory, and killed the engine")
        server.wait_for_log("planned again")
        assert context() < ENDLESS["max_tokens"]
        too_long = {"prompt": [1] * (context() + 1)}
        assert "maximum context length" in server.http.post("/v1/completions", json=too_long).text

        machine.set(16 * GIB, kills=1)
        server.kill_engine()
        server.wait_for_health("ok")
        assert context() == full


@pytest.mark.slow
def test_a_stall_without_memory_is_out_of_memory_and_not_a_time_out(tiny, machine):
    with serving(*tiny, "--step-timeout", 1.5, "--kv-offloading-size", 0, command=machine.command) as server:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            machine.set(10 * MIB)
            server.engine.send_signal(signal.SIGSTOP)
            message = last_error(response.iter_lines())
        assert message.startswith("The system ran out of memory")
        assert "too little is free now" in message
        assert server.process.wait(60) == 3
