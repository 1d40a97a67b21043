"""Ranks as threads of the test's process, over real gloo: a process for each would import torch anew."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
import torch.distributed as dist

from tests.support.engines import LIMITS, adapter_configs, make_drafts_cheap, mtp_config, vision_config
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.distributed.communicator import Communicator
from xpu_llm.distributed.transport import ThroughHost, host_group
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.quant.formats import RequestedPrecision


class ThreadedRanks:
    def __init__(self, configs):
        store, self._split = dist.HashStore(), configs[0].limits.parallel
        self._threads = [ThreadPoolExecutor(1) for _ in configs]

        def load(config):
            group, health = host_group(store, config.rank, len(configs), "127.0.0.1"), WorkerHealth()

            def connect(tensors):
                transport = ThroughHost(group, self._split, config.rank, tensors["exchange"])
                return Communicator(transport, self._split, config.rank, health.waiting)

            return Runner(config, health, connect=connect)

        loading = [thread.submit(load, config) for thread, config in zip(self._threads, configs, strict=True)]
        self.runners = [future.result() for future in loading]
        self.short_context = self.runners[0].short_context
        self.caches = {cache: min(r.caches[cache] for r in self.runners) for cache in self.runners[0].caches}
        self.saved, self.model, self.may_save = self.runners[0].saved, self.runners[0].model, True
        self.tower_fault = self.runners[0].tower_fault

    def start(self, *arguments):
        return self._on_all(lambda runner: runner.start(*arguments)())

    def follow(self, next_tokens):
        self._on_all(lambda runner: runner.follow(next_tokens))()

    def draft(self, *arguments):
        return self._on_all(lambda runner: runner.draft(*arguments))()

    def _on_all(self, run):
        steps = [
            thread.submit(run, runner) for thread, runner in zip(self._threads, self.runners, strict=True)
        ]
        return lambda: [step.result(120) for step in steps][self._split.sampling_rank]


def make_split_engine(
    folder,
    parallel,
    format="float32",
    backend="cpu",
    dtype=None,
    speculation=None,
    mtp=None,
    adapters=(),
    **limits,
):
    source = ModelSource(str(folder))
    model = read_model_spec(config := source.config_file())
    files = [str(path) for path in ([config] if folder.is_file() else source.weight_files())]
    precision = RequestedPrecision(format, dtype).resolve(model.dtype, model.stored)
    limits = replace(LIMITS, threads=1, parallel=parallel, **limits)
    configs = [
        WorkerConfig(
            str(config),
            files,
            backend,
            precision,
            limits,
            rank=rank,
            speculation=speculation,
            mtp=mtp and mtp_config(mtp, model),
            vision=limits.images and vision_config(source, model),
            adapters=adapter_configs(adapters, model),
        )
        for rank in range(parallel.ranks)
    ]
    threads = torch.get_num_threads()
    engine = Engine(configs[0], ThreadedRanks(configs))
    make_drafts_cheap(engine)
    torch.set_num_threads(threads)
    return engine
