"""Runs the sample text through a float model, one layer at a time, and sums up each matrix's inputs.

It runs on the CPU's own kernels whatever the device, so it gives the same bits at every start.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import c_int64
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.torch_ops import activate_expert, choose_experts
from xpu_llm.base.errors import InputError, UserError
from xpu_llm.base.sizes import strips
from xpu_llm.base.weights_cache import WeightsCache
from xpu_llm.checkpoint.reader import Checkpoint
from xpu_llm.checkpoint.stamps import check_unchanged
from xpu_llm.engine.batch_writer import write_sequence
from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.layers.moe import MoE
from xpu_llm.layers.weight import Weight
from xpu_llm.memory.buffers.sample_run import STRIP_ELEMENTS, SampleRun, is_streamed
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.input_summaries import InputSummaries
from xpu_llm.models.loader import Part, load_parts, shard_parts
from xpu_llm.models.rotated_loader import RoundedWeights
from xpu_llm.models.slabs import Slab, bind_slabs
from xpu_llm.quant import rotation
from xpu_llm.quant.formats import SYM_INT8
from xpu_llm.quant.sample_text import random_tokens
from xpu_llm.spec.shards import ModelShard
from xpu_llm.spec.weights import shard_weights

# An expert with fewer tokens is also shown those that came nearest to choosing it.
_LEAST_EXPERT_TOKENS = 48


def rounded_weights(
    config: WorkerConfig,
    shard: ModelShard,
    checkpoint: Checkpoint,
    cache: WeightsCache,
    progress: c_int64,
    on_running: Callable[[float], None],
) -> RoundedWeights | None:
    """None unless the rank rounds floats to a rotated format. Without a cache it runs the sample text now."""
    model, weights = shard.model, [w for w in shard_weights(shard) if w.is_rotated]
    if not (weights and config.weight_paths and model.takes_low_bit):
        return None
    tokens = [token for token in config.sample_tokens if token < model.vocab_size]
    tokens = tokens or random_tokens(model.vocab_size)
    run = SampleRun(model, config.limits.threads, len(tokens))
    file = cache.open("inputs", (config.overrides, tokens))
    cpu = CpuBackend(config.limits.threads, progress)
    summaries = InputSummaries(file, (w for own in run.weights.values() for w in own if w.is_rotated))
    if not summaries.is_whole:
        try:
            summaries.begin(cache)
            with rotation.one_thread():
                _Observer(run, cpu, checkpoint, summaries).run(tokens[: run.limits.max_model_len], on_running)
        except OSError as error:
            file.discard()
            raise UserError(f"Cannot write the statistics for {config.precision.name}: {error}.") from None
        check_unchanged(config.stamps)
        file.finish()
    return RoundedWeights(cpu, summaries)


class _Observer:
    """Its matrices stay in the checkpoint, and are multiplied a strip at a time, in 8 bits."""

    def __init__(
        self, run: SampleRun, cpu: CpuBackend, checkpoint: Checkpoint, summaries: InputSummaries
    ) -> None:
        self._run, self._cpu, self._summaries = run, cpu, summaries
        self._parts: dict[int | None, list[Part]] = defaultdict(list)
        for part in shard_parts(run.shard, checkpoint):
            self._parts[part.weight.layer].append(part)
        self._tensors = cpu.allocate(list(run.step_buffers()))
        self._stacks: dict[str, list[Slab]] = {}
        self._decoder = Decoder(
            run.shard, run.limits, Recorder(self._receive), self._tensors, stacks=self._stacks
        )
        # By the identity of a matrix's storage, which is empty, and by expert.
        self._streamed: dict[int, dict[int, list[Part]]] = defaultdict(lambda: defaultdict(list))

    def run(self, tokens: Sequence[int], on_running: Callable[[float], None]) -> None:
        write_sequence(self._decoder, tokens)
        self._load(None)
        self._decoder.embed_batch()
        for index in range(layers := len(self._run.shard.layers)):
            on_running(index / layers)
            caches = self._cpu.allocate(list(self._run.cache_buffers(index)))
            self._tensors |= caches
            own = self._load(index)
            self._decoder.run_layer(index)
            for name in (*own, *(() if index in self._decoder.model.shared_caches else caches)):
                del self._tensors[name]
            for held in (self._stacks, self._decoder.slabs, self._streamed):
                held.clear()
        del self._decoder  # it refers back to this, and the plan has no room for waiting on the collector

    def _load(self, layer: int | None) -> list[str]:
        own = self._cpu.allocate(list(self._run.weight_buffers(layer)))
        self._tensors |= own
        for weight in (weight for weight in self._run.weights.get(layer, ()) if weight.format is not None):
            if is_streamed(weight):
                assert weight.format is not None
                rows = range(weight.first_row, weight.first_row + weight.held_rows)
                slabs = [Slab(rows, Matrix(torch.empty(0), weight.format, len(rows), weight.columns))]
            else:
                slabs = bind_slabs(weight, None, self._tensors)
            self._decoder.slabs[weight.buffer_name] = slabs
            self._stacks.setdefault(weight.stack_name, []).extend(slabs)
        for part in (part for part in self._parts[layer] if is_streamed(part.weight)):
            (slab,) = self._decoder.slabs[part.weight.buffer_name]
            self._streamed[id(slab.matrix.storage)][part.expert].append(part)
        self._decoder.fill_constants(self._run.weights.get(layer, ()))
        small = [part for part in self._parts[layer] if not is_streamed(part.weight)]
        load_parts(small, self._decoder, self._cpu, None, lambda share: None)
        return list(own)

    def _receive(self, call: Call) -> None:
        matrices = (operand for operand in call.operands.values() if isinstance(operand, Matrix))
        if any(id(matrix.storage) in self._streamed for matrix in matrices):
            getattr(self, f"_{call.op}")(**call.operands)
        else:
            call.run(self._cpu)

    def _embed(self, token_ids: Tensor, table: Matrix, out: Tensor, scale: float, **_: Any) -> None:
        (part,) = self._streamed[id(table.storage)][0]
        for row, token in enumerate(token_ids.tolist()):
            if token < table.rows:
                out[row] = part.stored.read(slice(token, token + 1))[0].float() * scale

    def _linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, accumulate: bool, **_: Any
    ) -> None:
        self._observe(weight, x)
        self._multiply(x, weight, 0, bias, out, accumulate)

    def _experts(
        self, x: Tensor, scores: Tensor, spec: MoE, gate_up: Matrix, down: Matrix, out: Tensor, **others: Any
    ) -> None:
        def times(inputs: Tensor, matrix: Matrix, bias: Tensor | None, expert: int) -> Tensor:
            product = torch.empty(len(inputs), self._weight(matrix).rows)
            self._multiply(inputs, matrix, expert, bias, product, accumulate=False)
            return product

        self._observe(gate_up, x)
        scores = scores[:, : spec.count]
        chosen, weights = choose_experts(spec, scores)
        margins, sizes = scores - scores.gather(1, chosen[:, -1:]), []
        for expert in range(spec.count):
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            distances = margins[:, expert].neg().index_fill_(0, tokens, math.nan)  # which sorts last
            near = distances.argsort(stable=True)[: max(0, min(len(x), _LEAST_EXPERT_TOKENS) - len(tokens))]
            inputs, weight = x[torch.cat([tokens, near])], weights[tokens, ranks, None]
            if spec.weighs_inputs:
                inputs[: len(tokens)] *= weight
            projected = times(inputs, gate_up, others["gate_up_bias"], expert)
            activated = activate_expert(spec, others["activation"], projected)
            sizes.append(torch.linalg.vector_norm(activated, dim=0))
            if len(tokens):
                result = times(activated[: len(tokens)], down, others["down_bias"], expert)
                out.index_add_(0, tokens, result if spec.weighs_inputs else result.mul_(weight))
        if (whole := self._checked(down, torch.stack(sizes))).is_rotated:
            scales = torch.stack([rotation.column_scales(own) for own in sizes])
            self._summaries.add(whole, scales, scales[:0])

    def _observe(self, matrix: Matrix, x: Tensor) -> None:
        if (weight := self._checked(matrix, x.sum(0))).is_rotated:
            summary = rotation.summarize(x)
            self._summaries.add(weight, summary.column_scales[None], summary.directions)

    def _checked(self, matrix: Matrix, sums: Tensor) -> Weight:
        if not sums.isfinite().all():
            name = self._weight(matrix).buffer_name
            raise InputError(f"The inputs of {name} are NaN or infinite. The checkpoint may be damaged.")
        return self._weight(matrix)

    def _weight(self, matrix: Matrix) -> Weight:
        return self._streamed[id(matrix.storage)][0][0].weight

    def _multiply(
        self, x: Tensor, matrix: Matrix, expert: int, bias: Tensor | None, out: Tensor, accumulate: bool
    ) -> None:
        cpu, count = self._cpu, torch.tensor([len(x)], dtype=torch.int32)
        for part in self._streamed[id(matrix.storage)][expert]:
            for run, first_row in part.runs(part.source):
                for rows in strips(run, matrix.columns, STRIP_ELEMENTS):
                    first, height = first_row + rows.start - run.start, rows.stop - rows.start
                    storage = torch.zeros(
                        CPU.matrix_bytes(SYM_INT8, height, matrix.columns), dtype=torch.uint8
                    )
                    strip = replace(matrix, storage=storage, format=SYM_INT8, rows=height)
                    cpu.pack(strip, 0, cpu.quantize(SYM_INT8, part.stored.read(rows)))
                    own_bias = None if bias is None else bias[first : first + height]
                    columns = out[:, first - expert * part.weight.expert_stride :][:, :height]
                    cpu.linear(count, x, strip, own_bias, self._tensors["scratch"], columns, accumulate)
