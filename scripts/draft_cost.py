"""What a step costs with drafts, in plain steps, for one user at a published shape with random weights.

It also times the MTP head's two parts, if the family has one. Sizes take turns, and each is a median.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from real_shapes import SHAPES

from xpu_llm.base.run import Limits
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.engine.runner import Runner
from xpu_llm.engine.sampler import LogitsRequest
from xpu_llm.ipc.messages import MtpConfig, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.platforms.host import usable_cores
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.scheduler import Scheduler, make_group

LIMITS = Limits(usable_cores(), 1024, 256, 4, 16, 64, state_snapshots=8)


def load(shape: str, format: str) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "config.json").write_text(json.dumps(SHAPES[shape] | {"num_mtp_layers": 1}))
        model = read_model_spec(path)
        precision = RequestedPrecision(format).resolve(model.dtype, model.stored)
        mtp = MtpConfig(str(path), None) if model.named_mtp else None
        return Runner(WorkerConfig(str(path), None, "cpu", precision, LIMITS, mtp=mtp), WorkerHealth())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--format", default="sym_int4")
    parser.add_argument("--drafts", type=int, nargs="+", default=[1, 3, 7, 15])
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()

    runner, seconds = load(options.shape, options.format), defaultdict(list)
    scheduler = Scheduler([make_group(cache, LIMITS, True) for cache in runner.caches], LIMITS)
    scheduler.add(request := Request(0, list(range(1000, 1128)), 800))

    def timed(name: str, work, *arguments):
        started = time.perf_counter()
        work(*arguments)
        seconds[name].append(time.perf_counter() - started)

    for count in [0, *[0, *options.drafts] * options.runs]:
        plan = scheduler.with_drafts(scheduler.schedule(), {0: range(2000, 2000 + count)})
        logits = [LogitsRequest(row, None) for row in range(plan.tokens - count - 1, plan.tokens)]
        timed(f"{count} drafts", runner.start(plan, {}, logits))
        scheduler.commit(plan, {0: [len(request.tokens)]})
        if runner.mtp_model and count == options.drafts[0]:
            timed("the head follows a step", runner.follow, [5] * plan.tokens)
            row = scheduler.row_for_mtp(request, len(request.tokens) - 2, 5)
            timed("the head drafts a token", runner.draft, [row], [0], [LogitsRequest(0, 0)])
    for name, own in seconds.items():
        steps = median(own) / median(seconds["0 drafts"])
        print(f"{name}: {1000 * median(own):.1f} ms, {steps:.2f} plain steps")


if __name__ == "__main__":
    main()
