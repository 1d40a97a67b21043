"""A rank's part of a model with all its buffers, which runs the steps that the scheduler plans."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from xpu_llm.backends.interface import Backend, create_backend
from xpu_llm.base.overrides import overridden
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import format_bytes
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.opening import open_checkpoint
from xpu_llm.checkpoint.save_folder import SaveOrder
from xpu_llm.checkpoint.stamps import unchanged
from xpu_llm.distributed.communicator import Communicator
from xpu_llm.engine.batch_writer import BatchWriter
from xpu_llm.engine.cached_weights import cached_strips, weights_cache
from xpu_llm.engine.host_blocks import HostBlocks
from xpu_llm.engine.image_writer import ImageWriter
from xpu_llm.engine.mtp_loading import with_mtp
from xpu_llm.engine.pooling import Pooler
from xpu_llm.engine.profile_run import largest_step
from xpu_llm.engine.row_inputs import NO_INPUTS, RowInputs
from xpu_llm.engine.sample_run import rounded_weights
from xpu_llm.engine.sampler import LogitsRequest, Sampler, fill
from xpu_llm.engine.second_tier import SecondTierMemory, trim
from xpu_llm.engine.swap_space import SwapSpace
from xpu_llm.engine.tower_loading import load_tower, tower_fault
from xpu_llm.ipc.messages import Token, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.memory.buffer import Kind, Lifetime
from xpu_llm.memory.second_tier import SecondTierSizes
from xpu_llm.memory.table import buffers
from xpu_llm.models.adapters import load_adapters
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.loader import Part, load_parts, shard_parts
from xpu_llm.models.mtp import MtpHead
from xpu_llm.models.offload.sharing import share_with_cpu
from xpu_llm.models.saver import save_decoder
from xpu_llm.scheduler.step_plan import Row, StepPlan, Swaps
from xpu_llm.spec.backends import backend_traits
from xpu_llm.spec.shards import ModelShard, shape_of


def save_model(
    worker_config: WorkerConfig, order: SaveOrder, parts: Sequence[Part], decoder: Decoder, backend: Backend
) -> None:
    with unchanged(worker_config.stamps):
        config = overridden(
            json.loads(Path(worker_config.config_path).read_bytes()), json.loads(worker_config.overrides)
        )
    save_decoder(order, worker_config.precision, parts, decoder, backend, config, worker_config.stamps)


def _layout(config: WorkerConfig, shard: ModelShard) -> object:
    """What a restart may change of a block's bytes. The files and the formats stay as they were."""
    return config.limits.parallel, len(shard.layers)


class _Shares:
    """One measure of progress. Where the sample text runs, that takes the first half."""

    def __init__(self, on_loading: Callable[[float], None]) -> None:
        self._on_loading, self._start = on_loading, 0.0

    def of_sample_run(self, share: float) -> None:
        self._start = 0.5
        self._on_loading(share * self._start)

    def of_loading(self, share: float) -> None:
        self._on_loading(self._start + share * (1 - self._start))


class Runner:
    def __init__(
        self,
        config: WorkerConfig,
        health: WorkerHealth,
        on_loading: Callable[[float], None] = lambda share: None,
        connect: Callable[[Mapping[str, torch.Tensor]], Communicator] | None = None,
    ) -> None:
        """`connect` joins it to the other ranks, once its buffers exist."""
        with unchanged(config.stamps):
            config_path, overrides = Path(config.config_path), json.loads(config.overrides)
            model = read_model_spec(config_path, overrides)
            adapters = tuple(adapter for adapter, _ in config.adapters)
            vision = config.vision.spec if config.vision else None
            model = replace(model, pools=model.pools or config.pools, adapters=adapters, vision=vision)
            files = None if config.weight_paths is None else [Path(path) for path in config.weight_paths]
            checkpoint = open_checkpoint(model, config_path, files, overrides)
            # Before anything is allocated, so that a wrong checkpoint fails at once.
            shard = ModelShard(model, config.precision, config.limits.parallel, config.rank)
            parts = list(shard_parts(shard, checkpoint))
            shard, mtp_parts = with_mtp(shard, config.mtp)
            self.tower_fault = tower_fault(config)

            traits = backend_traits(config.backend)
            entries = buffers(shard.model, config.precision, shape_of(shard), config.limits, traits)
            second_tier_bytes = sum(entry.bytes for entry in entries if entry.kind is Kind.SECOND_TIER)
            trim(config.second_tier_file, second_tier_bytes)
            torch.set_num_threads(config.limits.threads)
            shares = _Shares(on_loading)
            cache = weights_cache(config)
            rounded = rounded_weights(config, shard, checkpoint, cache, health.progress, shares.of_sample_run)
            backend = create_backend(traits, config.limits.threads, health.progress, config.gpu_use)
            table = [buffer for entry in entries if entry.is_engines for buffer in entry.each()]
            tensors = backend.allocate([buffer for buffer in table if buffer.lifetime is Lifetime.RUN])
            staging = backend.allocate([buffer for buffer in table if buffer.lifetime is Lifetime.LOAD])
            communicator = connect(tensors) if connect else None
            decoder = Decoder(shard, config.limits, backend, tensors, communicator)
            cached = cached_strips(config, cache, every := [*parts, *mtp_parts], rounds=rounded is not None)
            load_parts(every, decoder, backend, staging["load.slice"], shares.of_loading, rounded, cached)
            load_adapters([Path(path) for _, path in config.adapters], parts, decoder)
            del rounded  # and its threads
            has_tower = vision and shard.first and not self.tower_fault
            tower = load_tower(config, backend, tensors, staging["load.slice"]) if has_tower else None
        if cached is not None:
            cached.finish()
        if config.save is not None:
            save_model(config, config.save, parts, decoder, backend)
        backend.finish_loading()
        cpu = share_with_cpu(decoder, backend)

        self.description = backend.description
        if cpu is not None:
            self.description += f", offloading to {cpu.description}"
        if (experts := decoder.context.cpu_experts) and math.isfinite(experts.least_streamed_tokens):
            self.description += f" in steps below {experts.least_streamed_tokens} tokens"
        if communicator is not None:
            self.description += (
                f", on each of {config.limits.parallel.ranks} ranks linked by {communicator.name}"
            )
        self.backend, self.decoder = backend, decoder
        self._batch_writer = BatchWriter(decoder)
        self.model, self._samples = shard.model, shard.last and not model.pools
        self._pooler = Pooler(decoder) if shard.last and model.pools else None
        self._image_writer = ImageWriter(decoder, tower.encode if tower else None) if vision else None
        self._inputs = NO_INPUTS  # of the latest step
        if self._samples:
            self.sampler = Sampler(decoder, backend)
        self._run_step = backend.record(self._step_ops)
        if self._samples:
            self._run_sampler = backend.record(self.sampler.run_ops)
        if tower:
            tower.record()
        if mtp_parts:
            head = MtpHead(decoder)
            self._run_draft = backend.record(partial(self._draft_ops, head))
            self._run_follow = backend.record(head.follow_ops)
        host_blocks = partial(HostBlocks, decoder, backend, cpu)
        self._swap_space = SwapSpace(decoder, host_blocks) if config.limits.swaps else None
        self._second_tier: SecondTierMemory | None = None
        if second_tier_bytes:
            blocks = SecondTierSizes(shard.model, config.precision, config.limits, traits).blocks
            self._second_tier = SecondTierMemory(
                config.second_tier_file,
                second_tier_bytes,
                blocks,
                host_blocks,
                _layout(config, shard),
                health.progress,
            )
        self.saved = self._second_tier.digests() if self._second_tier else [[] for _ in decoder.batches]
        # Each cache, with its blocks in the swap space.
        self.caches = self._swap_space.blocks if self._swap_space else dict.fromkeys(decoder.batches, 0)
        self.short_context = model.short_context_within(config.limits)
        # It only replays, which leaves the GIL free while the device works.
        self._thread = ThreadPoolExecutor(1, "step") if config.overlap else None
        self._health = health
        if config.gpu_use is not None:
            self._profile_run(config.limits, config.gpu_use.planned_bytes)

    def start(
        self,
        plan: StepPlan,
        chosen: Mapping[int, Sequence[int]],
        logits_requests: Sequence[LogitsRequest],
        inputs: Mapping[int, RowInputs] = NO_INPUTS,
    ) -> Callable[[], list[Token]]:
        """Returns a function that waits for the sampled tokens. The step may not run until then.

        `chosen` has the tokens of the step before. A `step_row` counts through the plan's rows.
        """
        self._health.newest_request.value = plan.newest_request
        if any(plan.swaps):
            self._copy(plan.swaps)
        if experts := self.decoder.context.cpu_experts:
            experts.placement.between_steps()
        self._inputs = inputs
        self._write(plan.rows, chosen, inputs)
        if self._pooler:
            self._pooler.write(plan.rows, inputs)
        if not self._samples:
            return self._run_stage
        slices = self.sampler.slices(logits_requests)
        self.sampler.write(first := next(slices, ()))
        if (wait := self.backend.start(self._run_step)) is None:
            wait = self._thread.submit(self._run_step).result if self._thread else self._run_step
        return partial(self._read_tokens, wait, first, slices)

    @property
    def may_save(self) -> bool:
        return self._second_tier is not None and self._second_tier.may_save

    def follow(self, next_tokens: Sequence[int]) -> None:
        self._batch_writer.write_tokens(next_tokens)
        self._run_follow()

    def draft(
        self, rows: Sequence[Row], hidden_rows: Sequence[int], logits_requests: Sequence[LogitsRequest]
    ) -> list[Token]:
        shifts = {id: RowInputs(rope_shift=own.rope_shift) for id, own in self._inputs.items()}
        self._write(rows, {}, shifts)
        fill(self.decoder.tensors["mtp.rows"], hidden_rows)
        fill(self.decoder.tensors["mtp.rope_rows"], [row.end for row in rows])
        self.sampler.write(logits_requests)
        self._run_draft()
        return self.sampler.read(logits_requests)

    def _write(
        self, rows: Sequence[Row], chosen: Mapping[int, Sequence[int]], inputs: Mapping[int, RowInputs]
    ) -> None:
        self._batch_writer.write(rows, chosen, inputs)
        if self._image_writer:
            self._image_writer.write(rows, inputs)

    def _copy(self, swaps: Sequence[Swaps]) -> None:
        """All that goes out comes first, since what comes in may take its blocks."""
        places = [place for place in (self._swap_space, self._second_tier) if place is not None]
        for place in places:
            place.copy_out(swaps)
        for place in places:
            place.copy_in(swaps)

    def _draft_ops(self, head: MtpHead) -> None:
        head.draft_ops()
        self.sampler.run_ops(head.logits_ops)

    def _step_ops(self) -> None:
        self.decoder.run_layers()
        if self._samples:
            self.sampler.run_ops()
        elif self._pooler:
            self._pooler.run_ops()

    def _run_stage(self) -> list[Token]:
        self._run_step()
        return self._pooler.read() if self._pooler else []

    def _profile_run(self, limits: Limits, planned_bytes: int) -> None:
        plan, logits_requests = largest_step(limits, list(self.caches))
        self.start(plan, {}, logits_requests)()
        if (peak_bytes := self.backend.peak_bytes()) is not None:
            measured = (
                f"its largest step took {format_bytes(peak_bytes)} of {format_bytes(planned_bytes)} planned"
            )
            self.description += f"; {measured}"
            if peak_bytes > planned_bytes:
                logging.getLogger(__name__).warning("Warning: the engine passed its plan: %s.", measured)

    def _read_tokens(
        self,
        wait: Callable[[], None],
        first: Sequence[LogitsRequest],
        others: Iterator[Sequence[LogitsRequest]],
    ) -> list[Token]:
        wait()
        tokens = self.sampler.read(first)
        for logits_requests in others:
            self.sampler.write(logits_requests)
            self._run_sampler()
            tokens += self.sampler.read(logits_requests)
        return tokens
