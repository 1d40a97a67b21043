"""What the host spends on one user's step of a 7B model through OpenCL, apart from waiting for the device.

The model has Qwen2.5-7B's layers and vocabulary, and so its launches, but narrow matrices. The device is
held back until a step is enqueued, so that a CPU runtime's threads take no time from the measured one.
"""

import argparse
import ctypes
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import pyopencl as cl
from real_shapes import TOKENIZER, dummy_flags

from xpu_llm.backends.opencl import commands
from xpu_llm.backends.opencl.device import open_device
from xpu_llm.cli.parser import Parser, args_of
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import EngineRequest, Submit
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.launch.start import checked_plan
from xpu_llm.launch.worker_configs import first_configs

NARROW = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def main() -> None:
    own = argparse.ArgumentParser(description=__doc__)
    own.add_argument("--device", default="cpu")
    own.add_argument("--steps", type=int, default=200)
    options = own.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        words = [*dummy_flags(Path(folder), "Qwen2.5-7B", TOKENIZER, **NARROW), "--device", options.device]
        words += ["--backend", "opencl", "--load-in-low-bit", "sym_int4", "--max-num-batched-tokens", 64]
        words += ["--max-num-seqs", 4, "--max-model-len", 512]
        (parser := Parser()).add_flags(EngineArgs)
        checked = checked_plan(args := args_of(EngineArgs, parser.parse(list(map(str, words)))))
        (config,) = first_configs(args, checked.plan, checked.placement)
        engine = Engine(config, Runner(config, WorkerHealth()), None)

    device, (_, api) = open_device(config.gpu_use.gpu), commands._native()
    finish = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(api[-1])
    waits: list[float] = []

    @type(finish)
    def release_and_finish(queue: int) -> int:
        start = time.perf_counter()
        gate.set_status(cl.command_execution_status.COMPLETE)
        status = finish(queue)
        waits.append(time.perf_counter() - start)
        return status

    enqueue, native_seconds = commands.Commands.__call__, []

    def timed_enqueue(step: commands.Commands) -> None:
        start = time.perf_counter()
        enqueue(step)
        native_seconds.append(time.perf_counter() - start - waits[-1])

    api[-1] = ctypes.cast(release_and_finish, ctypes.c_void_p)
    commands.Commands.__call__ = timed_enqueue
    engine.submit(Submit(0, EngineRequest([1], max_tokens=options.steps)))
    seconds = []
    while engine.busy:
        cl.enqueue_barrier(device.queue, wait_for=[gate := cl.UserEvent(device.context)])
        start = time.perf_counter()
        engine.launch()
        engine.collect()
        seconds.append(time.perf_counter() - start - waits.pop())
    spread = " to ".join(f"{1e3 * value:.2f}" for value in quantiles(seconds, n=10)[::8])
    print(f"The host spends {1e3 * median(seconds):.2f} ms a step (8 in 10 steps: {spread}).")
    print(f"Of that, {1e3 * median(native_seconds):.2f} ms go to the native call, and so to the driver.")


if __name__ == "__main__":
    main()
