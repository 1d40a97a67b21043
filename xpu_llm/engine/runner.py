"""A loaded model with all its buffers, which runs the steps that the scheduler plans."""

from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch

from xpu_llm.backends.interface import create_backend
from xpu_llm.engine.messages import Setup
from xpu_llm.engine.sampler import Sampler, fill
from xpu_llm.memory.buffer import Kind, Lifetime
from xpu_llm.memory.table import buffers
from xpu_llm.models.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.loader import find_parts, load_parts
from xpu_llm.scheduler.scheduler import StepPlan
from xpu_llm.spec.backends import backend_traits
from xpu_llm.spec.model_config import read_model_spec
from xpu_llm.spec.shards import shards


class Runner:
    def __init__(self, setup: Setup, progress: Callable[[float], None] = lambda share: None) -> None:
        model = read_model_spec(Path(setup.config_path))
        checkpoint: Checkpoint = RandomCheckpoint()
        if setup.weight_paths is not None:
            checkpoint = SafetensorsCheckpoint([Path(path) for path in setup.weight_paths])
        # Before anything is allocated, so that a wrong checkpoint fails at once.
        parts = list(find_parts(model, setup.precision, checkpoint))

        traits = backend_traits(setup.backend)
        torch.set_num_threads(setup.limits.threads)
        backend = create_backend(traits, setup.limits.threads)
        (shard,) = shards(model, setup.precision, setup.limits.split)
        entries = buffers(model, setup.precision, shard, setup.limits, traits)
        table = [buffer for entry in entries if entry.kind is not Kind.RESERVE for buffer in entry.each()]
        tensors = backend.allocate([buffer for buffer in table if buffer.lifetime is Lifetime.RUN])
        staging = backend.allocate([buffer for buffer in table if buffer.lifetime is Lifetime.LOAD])
        decoder = Decoder(model, setup.precision, setup.limits.block_size, backend, tensors)
        load_parts(parts, decoder, backend, staging["load.slice"], progress)
        backend.finish_loading()

        self.description = backend.description
        self.sampler = Sampler(decoder, backend)
        self._batch = decoder.batch
        self._block_size = setup.limits.block_size
        self._replay = backend.record(decoder.run_layers)

    def forward(self, plan: StepPlan) -> None:
        """Computes the plan's tokens. Their step rows follow the order of the plan's rows."""
        batch, size = self._batch, self._block_size
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for sequence, row in enumerate(plan.rows):
            (blocks,) = row.block_tables
            fill(batch.block_tables[sequence], blocks)
            token_ids += row.token_ids
            positions += range(row.start, row.end)
            slots += (
                blocks[position // size] * size + position % size for position in range(row.start, row.end)
            )
        fill(batch.token_count, [len(token_ids)])
        fill(batch.token_ids, token_ids)
        fill(batch.positions, positions)
        fill(batch.slots, slots)
        fill(batch.sequence_count, [len(plan.rows)])
        fill(batch.query_starts, [0, *accumulate(len(row.token_ids) for row in plan.rows)])
        self._replay()
