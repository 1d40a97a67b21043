"""Binds the op interface to the C++ kernels. A recording is an array of calls that one call replays."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.cpu import abi, packing
from xpu_llm.backends.cpu.library import Kernels, chosen_library
from xpu_llm.backends.cpu.packing import PanelLayout
from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import OP_NAMES, Batch, BlockCopies, Logprobs, Matrix, SamplingRows, StateBatch
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.caches import scale_elements
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import SYM_INT4, SYM_INT8, WeightFormat


@dataclass(frozen=True)
class _Cache:
    storage: Tensor


@dataclass(frozen=True)
class _Rows:
    """They may lie within wider ones."""

    tensor: Tensor


class _Recording:
    def __init__(self, kernels: Kernels, calls: Sequence[tuple[str, dict[str, Any]]]) -> None:
        self._kernels = kernels
        self._operands = calls  # keeps the tensors alive
        self._arguments = [
            abi.arguments_of(op)(**{name: _to_c(value) for name, value in operands.items()})
            for op, operands in calls
        ]
        self._calls = (abi.Call * len(calls))()
        for call, (op, _), arguments in zip(self._calls, calls, self._arguments, strict=True):
            call.op = ctypes.cast(getattr(kernels.library, f"xl_{op}"), ctypes.c_void_p)
            call.args = ctypes.addressof(arguments)

    def __call__(self) -> None:
        self._kernels.library.xl_replay(self._kernels.pool, self._calls, len(self._calls))


def _to_c(value: Any) -> Any:
    if isinstance(value, Matrix):
        return packing.describe(value)
    if isinstance(value, _Cache):
        (_, heads, slots, width), dtype = value.storage.shape, str(value.storage.dtype).removeprefix("torch.")
        head_dim = width - scale_elements(dtype)
        return abi.Cache(value.storage.data_ptr(), abi.CACHE_ENCODINGS[dtype], heads, slots, head_dim)
    if isinstance(value, _Rows):
        return abi.Rows(_to_c(value.tensor[:1]), value.tensor.stride(0))
    if isinstance(value, StateBatch):
        return abi.StateBatch(*(_to_c(getattr(value, name)) for name, *_ in abi.StateBatch._fields_))
    if isinstance(value, Tensor):
        if not value.is_contiguous() or value.dtype not in (torch.float32, torch.int32, torch.uint8):
            raise ValueError(
                f"the CPU kernels take contiguous float32 and int32 operands, not this {value.dtype}"
            )
        return value.data_ptr()
    return value


def _check_scratch(scratch: Tensor, needed_bytes: int) -> None:
    if scratch.nbytes < needed_bytes:
        raise ValueError(f"the op needs {needed_bytes} bytes of scratch and was given {scratch.nbytes}")


class CpuBackend(PanelLayout, Backend):
    traits = CPU

    def __init__(
        self, threads: int, progress: ctypes.c_int64, library: Path | None = None, team: int | None = None
    ) -> None:
        self.progress = progress
        self._kernels = Kernels(library or chosen_library(), threads, progress, team)
        self._recorded: list[tuple[str, dict[str, Any]]] | None = None
        self.description = f"native {self._kernels.instruction_set} kernels, {threads} threads"

    def quantize(self, format: WeightFormat, weight: Tensor) -> Tensor:
        (rows, columns), size = weight.shape, format.group_size
        encoding = abi.ENCODINGS.get(str(weight.dtype).removeprefix("torch."))
        if (
            format.name not in (SYM_INT4.name, SYM_INT8.name)
            or not size
            or columns % size
            or encoding is None
        ):
            return super().quantize(format, weight)
        out = torch.empty(rows, format.row_bytes(columns), dtype=torch.uint8)
        self._call(
            "quantize",
            weights=weight.contiguous().view(torch.uint8),
            encoding=encoding,
            groups=weight.numel() // size,
            group_size=size,
            bits=format.bits,
            out=out,
        )
        return out

    def finish_loading(self) -> None:
        torch.set_num_threads(1)  # its threads would spin against the pool's after each small copy

    def record(self, ops: Callable[[], None]) -> Callable[[], None]:
        calls: list[tuple[str, dict[str, Any]]] = []
        self._recorded = calls
        try:
            ops()
        finally:
            self._recorded = None
        segments: list[Callable[[], object]] = []
        for is_hosts, run in groupby(calls, key=lambda call: call[0] == "between"):
            if is_hosts:
                segments += (operands["action"] for _, operands in run)
            else:
                segments.append(_Recording(self._kernels, list(run)))

        def replay() -> None:
            for segment in segments:
                segment()

        return replay

    def between(self, action: Callable[[], object]) -> None:
        if self._recorded is None:
            action()
        else:
            self._recorded.append(("between", {"action": action}))

    def _call(self, op: str, **operands: Any) -> None:
        if self._recorded is None:
            _Recording(self._kernels, [(op, operands)])()
        else:
            self._recorded.append((op, operands))

    def embed(
        self, count: Tensor, token_ids: Tensor, table: Matrix, out: Tensor, scale: float = 1, first: int = 0
    ) -> None:
        self._call("embed", count=count, token_ids=token_ids, table=table, out=out, scale=scale, first=first)

    def gather_rows(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None:
        self._call("gather_rows", count=count, indices=indices, x=x, width=x.shape[1], out=out)

    def gather_columns(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None:
        self._call("gather_columns", count=count, indices=indices, x=x, width=x.shape[1], out=out)

    def norm(
        self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, accumulate: bool = False
    ) -> None:
        self._call(
            "norm",
            count=count,
            x=_Rows(x),
            weight=weight,
            width=len(weight),
            stretches=x.shape[1] // len(weight),
            epsilon=epsilon,
            accumulate=accumulate,
            out=_Rows(out),
        )

    def linear(
        self,
        count: Tensor,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        scratch: Tensor,
        out: Tensor,
        accumulate: bool = False,
    ) -> None:
        if weight.format.group_size is not None:
            _check_scratch(scratch, self._kernels.library.xl_linear_scratch_bytes(*x.shape))
        self._call(
            "linear",
            count=count,
            x=x,
            weight=weight,
            bias=bias,
            accumulate=accumulate,
            scratch=scratch,
            out=out[:1],  # its rows may lie within wider ones
            out_stride=out.stride(0),
        )

    def gated_activation(
        self, count: Tensor, gate: Tensor, up: Tensor, activation: Activation, out: Tensor
    ) -> None:
        self._call(
            "gated_activation",
            count=count,
            gate=_Rows(gate),
            has_one_gate=gate.shape[1] == 1,
            up=_Rows(up),
            activation=abi.ACTIVATIONS[activation],
            width=out.shape[1],
            out=out,
        )

    def soft_cap(self, count: Tensor, logits: Tensor, cap: float) -> None:
        self._call("soft_cap", count=count, logits=logits, width=logits.shape[1], cap=cap)

    def experts(
        self,
        count: Tensor,
        x: Tensor,
        scores: Tensor,
        spec: MoE,
        activation: Activation,
        gate_up: Matrix,
        down: Matrix,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        pairs, library = len(x) * spec.active, self._kernels.library
        _check_scratch(scratch, library.xl_experts_scratch_bytes(pairs, spec.count, x.shape[1], spec.width))
        self._call(
            "experts",
            count=count,
            x=x,
            scores=_Rows(scores),
            experts=spec.count,
            first_held=spec.first_held,
            held=spec.held,
            active=spec.active,
            renormalizes=spec.renormalizes,
            activation=abi.ACTIVATIONS[activation],
            gate_up=gate_up,
            down=down,
            capacity=len(x),
            scratch=scratch,
            out=out,
        )

    def rope_store(self, batch: Batch, spec: Attention, cos_sin: Tensor, qkv: Tensor, cache: Tensor) -> None:
        self._call(
            "rope_store",
            count=batch.token_count,
            positions=batch.positions,
            slots=batch.slots,
            cos_sin=cos_sin,
            query_heads=spec.query_heads,
            rope_width=spec.rope.width,
            qkv=_Rows(qkv),
            cache=_Cache(cache),
        )

    def attention(
        self,
        batch: Batch,
        spec: Attention,
        block_size: int,
        qkv: Tensor,
        cache: Tensor,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        sequences, blocks_per_table = batch.block_tables.shape
        kernels = self._kernels
        _check_scratch(
            scratch, kernels.library.xl_attention_scratch_bytes(kernels.threads, spec.head_dim, sequences)
        )
        self._call(
            "attention",
            sequence_count=batch.sequence_count,
            query_starts=batch.query_starts,
            positions=batch.positions,
            block_tables=batch.block_tables,
            blocks_per_table=blocks_per_table,
            block_size=block_size,
            query_heads=spec.query_heads,
            window=spec.window or 0,
            scale=spec.score_scale,
            cap=spec.score_cap or 0,
            qkv=_Rows(qkv),
            cache=_Cache(cache),
            scratch=scratch,
            out=out,
        )

    def convolve(self, batch: StateBatch, x: Tensor, taps: Matrix, tails: Tensor, out: Tensor) -> None:
        self._call("convolve", batch=batch, x=_Rows(x), taps=taps, tails=tails, out=out)

    def delta_rule(
        self,
        batch: StateBatch,
        spec: GatedDeltaNet,
        qkv: Tensor,
        rates: Tensor,
        decay: Tensor,
        states: Tensor,
        out: Tensor,
    ) -> None:
        sizes = {name: getattr(spec, name) for name in ("key_heads", "value_heads", "key_dim", "value_dim")}
        self._call(
            "delta_rule", batch=batch, qkv=qkv, rates=rates, decay=decay, states=states, out=out, **sizes
        )

    def copy_blocks(self, copies: BlockCopies, block_size: int, source: Tensor, target: Tensor) -> None:
        self._call(
            "copy_blocks", block_size=block_size, source=_Cache(source), target=_Cache(target), **vars(copies)
        )

    def sample(self, count: Tensor, logits: Tensor, rows: SamplingRows, scratch: Tensor, out: Tensor) -> None:
        vocabulary = logits.shape[1]
        _check_scratch(
            scratch, self._kernels.library.xl_sample_scratch_bytes(self._kernels.threads, vocabulary)
        )
        self._call(
            "sample",
            count=count,
            logits=logits,
            vocabulary=vocabulary,
            history_capacity=rows.history.shape[1],
            bias_capacity=rows.bias_tokens.shape[1],
            scratch=scratch,
            tokens=out,
            **vars(rows),
        )

    def log_probabilities(self, count: Tensor, logits: Tensor, tokens: Tensor, logprobs: Logprobs) -> None:
        self._call(
            "log_probabilities",
            count=count,
            logits=logits,
            vocabulary=logits.shape[1],
            tokens=tokens,
            max_logprobs=logprobs.top_tokens.shape[1],
            **vars(logprobs),
        )


def _on_the_host(op: str) -> Callable[..., None]:
    return lambda self, *values, **named: self.between(partial(getattr(Backend, op), self, *values, **named))


# An op without a kernel keeps its place in a recording.
for _op in OP_NAMES - vars(CpuBackend).keys():
    setattr(CpuBackend, _op, _on_the_host(_op))
