"""An engine in the test's own process."""

from dataclasses import replace

import torch
from msgspec import structs

from tests.support.opencl import present_card
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import GIB
from xpu_llm.checkpoint.adapter import ADAPTER_WEIGHTS_FILE, read_adapter
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.mtp import find_mtp
from xpu_llm.checkpoint.save_folder import SaveOrder
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.vision import find_vision
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.engine.speculation.draft_model import DraftModel
from xpu_llm.ipc.messages import EngineOutput, MtpConfig, Submit, VisionConfig, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.launch.worker_configs import file_fields
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.spec.devices import Gpu, GpuUse

LIMITS = Limits(
    threads=2,
    max_model_len=512,
    max_num_batched_tokens=256,
    max_num_seqs=8,
    block_size=16,
    kv_blocks=256,
    state_snapshots=8,
)


def make_engine(
    folder,
    format="float32",
    backend="cpu",
    reuse_prefixes=True,
    overlap=False,
    save_path=None,
    dummy=False,
    dtype=None,
    kv_dtype=None,
    speculation=None,
    draft=None,
    mtp=None,
    second_tier_file=None,
    adapters=(),
    images=None,
    **limits,
):
    """`draft` is a small model's folder, and `mtp` the folder or file that holds a head."""
    model = describe(source := ModelSource(str(folder))).model
    gpu = present_card() if backend == "opencl" else Gpu("the GPU", backend, 0)
    config = WorkerConfig(
        **file_fields(source, model, dummy),
        backend=backend,
        precision=RequestedPrecision(format, dtype, kv_dtype).resolve(model.dtype, model.stored),
        limits=replace(LIMITS, images=images, **limits),
        reuse_prefixes=reuse_prefixes and not model.encoder,
        overlap=overlap,
        gpu_use=GpuUse(gpu, 4 * GIB, 4 * GIB) if backend in ("xpu", "cuda", "opencl") else None,
        save=save_path and SaveOrder(str(save_path), {}),
        speculation=speculation,
        mtp=mtp and mtp_config(mtp, model),
        vision=images and vision_config(source, model),
        second_tier_file=second_tier_file,
        adapters=adapter_configs(adapters, model),
    )
    threads = torch.get_num_threads()
    drafter = None
    if draft is not None:
        source = ModelSource(str(draft))
        small = structs.replace(config, **file_fields(source, describe(source).model))
        drafter = DraftModel(small, Runner(small, WorkerHealth()), model.vocab_size)
    engine = Engine(config, Runner(config, WorkerHealth()), drafter)
    make_drafts_cheap(engine)
    torch.set_num_threads(threads)
    return engine


def adapter_configs(folders, model):
    return tuple(
        (read_adapter(ModelSource(str(folder)), "name", model, False), str(folder / ADAPTER_WEIGHTS_FILE))
        for folder in folders
    )


def vision_config(source, model):
    described, held = (found := find_vision(source, model, None)).files(source)
    return VisionConfig(found.spec, str(described), list(map(str, held)), is_optional=True)


def mtp_config(holder, model):
    found = find_mtp(source := ModelSource(str(holder)), model)
    files = [*source.gguf_files(), *map(source.require, found.filenames)]
    return MtpConfig(str(source.config_file()), list(map(str, files)), packed=found.packed)


class FixedCosts(StepCosts):
    def __init__(self, fixed_seconds, seconds_per_token):
        super().__init__()
        self._fixed_seconds, self.seconds_per_token = fixed_seconds, seconds_per_token

    def add(self, tokens, seconds):
        pass

    def skip(self):
        pass


def make_drafts_cheap(engine):
    """So that what is drafted does not depend on the clock."""
    if (speculator := engine._speculator) is not None:
        speculator._costs = FixedCosts(1, 0.002)
        if speculator._drafter is not None:
            speculator._drafter._costs = FixedCosts(0.002, 0)


def run_requests(engine, requests):
    """Each request's outputs, merged into one, without the time that it waited."""
    results = [EngineOutput(index) for index in range(len(requests))]
    for index, request in enumerate(requests):
        engine.submit(Submit(index, request))
    while engine.busy:
        engine.launch()
        for output in engine.collect():
            merged = results[output.request_id]
            assert (merged.finish_reason, merged.error) == (None, None), "an output came after the last one"
            output.scored, output.generated = (
                [*merged.scored, *output.scored],
                [*merged.generated, *output.generated],
            )
            output.reused_tokens, output.queued_seconds = merged.reused_tokens + output.reused_tokens, 0.0
            results[output.request_id] = output
    return results


def ids(tokens):
    return [token.id for token in tokens]
