"""Ranks as threads of the test's process, over real gloo: a process for each would import torch anew."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
import torch.distributed as dist

from tests.support.engines import LIMITS
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.distributed.communicator import Links
from xpu_llm.distributed.transport import ThroughHost, host_group
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import Setup
from xpu_llm.ipc.worker_health import Vitals
from xpu_llm.quant.formats import RequestedPrecision


class ThreadedRanks:
    def __init__(self, setups):
        store, self._split = dist.HashStore(), setups[0].limits.split
        self._threads = [ThreadPoolExecutor(1) for _ in setups]

        def load(setup):
            group, vitals = host_group(store, setup.rank, len(setups), "127.0.0.1"), Vitals()

            def link(tensors):
                transport = ThroughHost(group, self._split, setup.rank, tensors["exchange"])
                return Links(transport, self._split, setup.rank, vitals.waiting)

            return Runner(setup, vitals, link=link)

        loading = [thread.submit(load, setup) for thread, setup in zip(self._threads, setups, strict=True)]
        self.runners = [future.result() for future in loading]
        self.short_context = self.runners[0].short_context
        self.caches = {cache: min(r.caches[cache] for r in self.runners) for cache in self.runners[0].caches}

    def start(self, plan, chosen, picks):
        def run(runner):
            return runner.start(plan, chosen, picks)()

        steps = [
            thread.submit(run, runner) for thread, runner in zip(self._threads, self.runners, strict=True)
        ]
        return lambda: [step.result(120) for step in steps][self._split.sampling_rank]


def make_split_engine(folder, split, format="float32", backend="cpu", dtype=None, **limits):
    source = ModelSource(str(folder))
    model = read_model_spec(config := source.config_file())
    files = [str(path) for path in ([config] if folder.is_file() else source.weight_files())]
    precision = RequestedPrecision(format, dtype).resolve(model.dtype, model.stored)
    limits = replace(LIMITS, threads=1, split=split, **limits)
    setups = [Setup(str(config), files, backend, precision, limits, rank=rank) for rank in range(split.ranks)]
    threads = torch.get_num_threads()
    engine = Engine(setups[0], ThreadedRanks(setups))
    torch.set_num_threads(threads)
    return engine
