"""Fresh processes must build the same tables. Unguarded, one in twenty differs on Intel processors."""

import subprocess
import sys

import pytest

from tests.support.checkpoints import write_checkpoint

# Forks, because the race is in a process's first call, and importing torch for each would take minutes.
STARTS = """
import hashlib, os, sys
import xpu_llm.backends.cpu.backend
from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.base.run import Limits

precision, limits = RequestedPrecision(None).resolve("float32"), Limits(2, 2048, 64, 1, 16, 128)
os.chdir(sys.argv[1])
setup = WorkerConfig("config.json", ["model.safetensors"], "cpu", precision, limits, False)
for _ in range(200):
    if not (child := os.fork()):
        table = Runner(setup, WorkerHealth()).decoder.context.tensors["rope.0"]
        print(hashlib.sha256(table.numpy()).hexdigest(), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""


@pytest.mark.slow
def test_every_start_has_the_same_rotary_table(tmp_path):
    write_checkpoint(tmp_path, max_position_embeddings=2048)
    digests = subprocess.check_output([sys.executable, "-c", STARTS, tmp_path], text=True).split()
    assert (len(digests), len(set(digests))) == (200, 1)
