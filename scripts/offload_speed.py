"""How fast the CPU decodes offloaded experts, and what handing a layer over costs.

The model has some layers of Qwen3-30B-A3B, with random weights and all experts on the CPU. The device is
idle whenever a clock runs, so that a CPU runtime's threads take no time from the measured ones.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

from real_shapes import TOKENIZER, TOKENIZER_VOCABULARY, dummy_flags

from xpu_llm.backends.opencl.device import open_device
from xpu_llm.base.sampling import Sampling
from xpu_llm.bench.read_speed import read_bytes_per_second
from xpu_llm.cli.parser import Parser, args_of
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import EngineRequest, Submit
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.launch.start import checked_plan
from xpu_llm.launch.worker_configs import first_configs

CARD_SECONDS = 300e-6  # its part of a layer


def main() -> None:
    own = argparse.ArgumentParser(description=__doc__)
    own.add_argument("--device", default="cpu")
    own.add_argument("--format", default="sym_int4")
    own.add_argument("--layers", type=int, default=12)
    own.add_argument("--steps", type=int, default=40)
    options = own.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": options.layers, "vocab_size": TOKENIZER_VOCABULARY}
        words = [*dummy_flags(Path(folder), "Qwen3-30B-A3B", TOKENIZER, **sizes), "--device", options.device]
        words += ["--backend", "opencl", "--load-in-low-bit", options.format, "--n-cpu-moe", options.layers]
        words += ["--max-num-batched-tokens", 1, "--max-num-seqs", 1, "--max-model-len", 512]
        words += ["--speculative-config", '{"method": "none"}']
        (parser := Parser()).add_flags(EngineArgs)
        checked = checked_plan(args := args_of(EngineArgs, parser.parse(list(map(str, words)))))
        (config,) = first_configs(args, checked.plan, checked.placement)
        engine = Engine(config, runner := Runner(config, WorkerHealth()), None)

    queue, experts = open_device(config.gpu_use.gpu).queue, runner.decoder.context.cpu_experts
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, action: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: object) -> None:
            queue.finish()
            start = time.perf_counter()
            action(*arguments)
            queue.finish()
            seconds[name].append(time.perf_counter() - start)

        return run

    experts._inputs.to_cpu = timed("to the CPU", experts._inputs.to_cpu)
    experts._upload_results = timed("back", experts._upload_results)
    engine.submit(Submit(0, EngineRequest([1], options.steps, Sampling(temperature=1))))
    while engine.busy:
        engine.launch()
        engine.collect()

    # A CPU runtime's pauses would put the pool to sleep. A card's are short, and busy waits stand for them.
    time.sleep(1)
    limit = read_bytes_per_second()
    for layer in [*range(options.layers)] * options.steps:
        experts._scores.normal_()
        start = time.perf_counter() + CARD_SECONDS
        while time.perf_counter() < start:
            pass
        experts._compute_on_cpu(layer)
        seconds["experts"].append(time.perf_counter() - start)

    spec = checked.plan.config.model.layers[0].feed_forward
    rate = (
        checked.plan.offloaded_bytes / options.layers * spec.active / spec.count / median(seconds["experts"])
    )
    print(f"The CPU's experts read {rate / 1e9:.1f} GB/s: {rate / limit:.0%} of {limit / 1e9:.1f} GB/s.")
    print(
        "Per layer:", ", ".join(f"{name} {1e6 * median(values):.0f} us" for name, values in seconds.items())
    )


if __name__ == "__main__":
    main()
