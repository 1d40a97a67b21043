"""Where a load's time goes on the CPU, op by op, and the memory it takes. The weights are random."""

import argparse
import json
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from xpu_llm.backends.cpu import backend
from xpu_llm.base.run import Limits
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import EngineRequest, Submit, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.platforms.host import usable_cores
from xpu_llm.quant.formats import RequestedPrecision

BLOCK_SIZE = 16
STEP_TOKENS = 256
PARTS = {"linear": "matmuls", "experts": "matmuls", "attention": "attention", "sample": "sampling"}
Recording = backend._Recording


def timed_engine(options: argparse.Namespace, seconds: Counter[str]) -> Engine:
    """Each op adds its time to its part of `seconds`."""

    def record(kernels, calls):
        ops = [(PARTS.get(call.op, "other ops"), Recording(kernels, [call])) for call in calls]

        def replay() -> None:
            for part, op in ops:
                start = time.perf_counter()
                op()
                seconds[part] += time.perf_counter() - start

        return replay

    context = options.input_tokens + options.output_tokens
    config = json.loads(ModelSource(options.model).require("config.json").read_text())
    config["max_position_embeddings"] = max(context, config["max_position_embeddings"])
    config["num_hidden_layers"] = options.layers or config["num_hidden_layers"]
    blocks = options.users * -(-context // BLOCK_SIZE)
    limits = Limits(usable_cores(), context, STEP_TOKENS, options.users, BLOCK_SIZE, blocks)
    precision = RequestedPrecision(options.format, None, options.kv_cache_dtype)
    with tempfile.TemporaryDirectory() as folder, patch.object(backend, "_Recording", record):
        (path := Path(folder) / "config.json").write_text(json.dumps(config))
        model = read_model_spec(path)
        worker_config = WorkerConfig(
            str(path), None, "cpu", precision.resolve(model.dtype, model.stored), limits
        )
        return Engine(worker_config, Runner(worker_config, WorkerHealth()))


def anonymous_mebibytes() -> int:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--format", default="rot4")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--users", type=int, default=1)
    parser.add_argument("--input-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=128)
    options = parser.parse_args()

    engine = timed_engine(options, seconds := Counter())
    for user in range(options.users):
        prompt = random.Random(user).choices(range(1000, 32000), k=options.input_tokens)
        engine.submit(Submit(user, EngineRequest(prompt, options.output_tokens)))
    answered, finished = set(), set()
    for phase, done in (("Until each has a token", answered), ("After that", finished)):
        seconds.clear()
        start = time.perf_counter()
        while len(done) < options.users:
            engine.launch()
            for output in engine.collect():
                answered.update([output.request_id] if output.generated else [])
                finished.update([output.request_id] if output.finish_reason else [])
        total = time.perf_counter() - start
        seconds["Python"] = total - seconds.total()
        parts = (f"{part} {spent:.3f} s ({spent / total:.1%})" for part, spent in seconds.most_common())
        print(f"{phase}, {total:.2f} s:", ", ".join(parts))
    print(f"Anonymous memory: {anonymous_mebibytes()} MiB.")


if __name__ == "__main__":
    main()
