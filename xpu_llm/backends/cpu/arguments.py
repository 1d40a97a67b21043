"""From an op's operands to its C structure.

A member is the operand of its name, a field of an operand, or what the op's function here works out.
"""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.cpu import abi, packing
from xpu_llm.backends.cpu.library import Kernels
from xpu_llm.backends.ops import Batch, Logprobs, Matrix, SamplingRows
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.caches import scale_elements
from xpu_llm.layers.moe import MoE

Members = dict[str, Any]  # with "needs": the library's function for its scratch, and that one's arguments


def _linear(x: Tensor, weight: Matrix, out: Tensor, **_: Any) -> Members:
    needs = ("linear", *x.shape) if weight.format.group_size else None
    return {"out": out[:1], "out_stride": out.stride(0), "needs": needs}  # its rows may lie in wider ones


def _add_low_rank(x: Tensor, down: Tensor, up: Tensor, **_: Any) -> Members:
    if down.dtype != up.dtype:
        raise ValueError(f"an adapter's matrices need one type, not {down.dtype} and {up.dtype}")
    own: Members = {"most_rank": down.shape[1], "columns": down.shape[2], "rows": up.shape[2]}
    own |= {"encoding": abi.ENCODINGS[str(down.dtype).removeprefix("torch.")]}
    own |= {"down": down.view(torch.uint8), "up": up.view(torch.uint8)}
    return own | {"needs": ("low_rank", len(x), down.shape[1])}


def _experts(x: Tensor, spec: MoE, **_: Any) -> Members:
    needs = "experts", len(x) * spec.active, spec.count, x.shape[1], spec.width
    alpha, limit = spec.swiglu or (0, 0)
    own = {"has_weights": spec.routing is not None, "alpha": alpha, "limit": limit}
    return own | {"experts": spec.count, "capacity": len(x), "needs": needs}


def _multiply_heads(x: Tensor, weight: Matrix, heads: int, rows: int, out: Tensor, **_: Any) -> Members:
    widths = {"x_width": x.shape[1] // heads, "out_width": out.shape[1] // heads}
    return widths | {"capacity": len(x), "needs": ("multiply_heads", len(x), heads, weight.columns + rows)}


def _rope_store(batch: Batch, spec: Attention, **_: Any) -> Members:
    rope = {"rope_width": spec.rope.width, "is_interleaved": spec.rope.is_interleaved}
    own: Members = {"scales_queries": spec.rope.query_scaling is not None, "stores": spec.stores}
    own |= {"rope_start": spec.rope_start}
    return rope | own | {"count": batch.token_count}


def _attention(batch: Batch, spec: Attention, threads: int, **_: Any) -> Members:
    sequences, blocks = batch.block_tables.shape
    scores: Members = {"window": spec.window or 0, "scale": spec.score_scale, "cap": spec.score_cap or 0}
    scores["spans"] = batch.spans_for(spec)
    return scores | {"blocks_per_table": blocks, "needs": ("attention", threads, spec.head_dim, sequences)}


def _sample(logits: Tensor, rows: SamplingRows, out: Tensor, threads: int, **_: Any) -> Members:
    sizes = {"history_capacity": rows.history.shape[1], "bias_capacity": rows.bias_tokens.shape[1]}
    return sizes | {
        "vocabulary": logits.shape[1],
        "tokens": out,
        "needs": ("sample", threads, logits.shape[1]),
    }


def _log_probabilities(logits: Tensor, logprobs: Logprobs, **_: Any) -> Members:
    return {"vocabulary": logits.shape[1], "max_logprobs": logprobs.top_tokens.shape[1]}


KERNELS: dict[str, Callable[..., Members]] = {
    **dict.fromkeys(
        ("embed", "convolve", "delta_rule", "selective_scan", "copy_blocks", "quantize"), lambda **_: {}
    ),
    **dict.fromkeys(("feedback_gains", "round_rotated"), lambda **_: {}),
    **dict.fromkeys(
        ("gather_rows", "gather_columns", "pool_rows", "layer_norm", "activate", "clamp"),
        lambda x, **_: {"width": x.shape[1]},
    ),
    "norm": lambda x, weight, **_: {"width": len(weight), "stretches": x.shape[1] // len(weight)},
    "linear": _linear,
    "add_low_rank": _add_low_rank,
    "gated_activation": lambda gate, out, **_: {"has_one_gate": gate.shape[1] == 1, "width": out.shape[1]},
    "soft_cap": lambda logits, **_: {"width": logits.shape[1]},
    "experts": _experts,
    "scale": lambda x, weight, **_: {"width": x.shape[1], "has_one_weight": len(weight) == 1},
    "multiply_heads": _multiply_heads,
    "route": lambda spec, **_: vars(spec.routing) | {"experts": spec.count},
    "rope_store": _rope_store,
    "attention": _attention,
    "sample": _sample,
    "log_probabilities": _log_probabilities,
}


def arguments(call: Call, kernels: Kernels) -> Any:
    members: Members = {}
    for operand in filter(is_dataclass, call.operands.values()):
        members |= vars(operand)
    members |= call.operands | KERNELS[call.op](threads=kernels.threads, **call.operands)
    if needs := members.get("needs"):
        size = getattr(kernels.library, f"xl_{needs[0]}_scratch_bytes")(*needs[1:])
        if (given := members["scratch"].nbytes) < size:
            raise ValueError(f"the op needs {size} bytes of scratch and was given {given}")
    if "activation" in members:
        members["activation"] = abi.ACTIVATIONS[members["activation"]]
    return _structure(abi.arguments_of(call.op), members)


def _structure(kind: Any, members: Members) -> Any:
    return kind(*(_to_c(own, members[name]) for name, own in kind._fields_))


def _to_c(kind: Any, value: Any) -> Any:
    if kind is abi.Matrix:
        return packing.describe(value)
    if kind is abi.Cache:
        (*sizes, width), dtype = value.shape, str(value.dtype).removeprefix("torch.")
        return kind(value.data_ptr(), abi.CACHE_ENCODINGS[dtype], *sizes, width - scale_elements(dtype))
    if kind is abi.Rows:
        return kind(_to_c(None, value[:1]), value.stride(0))
    if kind is abi.StateBatch:
        return _structure(kind, vars(value))
    if not isinstance(value, Tensor):
        return value
    if not value.is_contiguous() or value.dtype not in (torch.float32, torch.int32, torch.uint8):
        raise ValueError(
            f"the CPU kernels take contiguous float32 and int32 operands, not this {value.dtype}"
        )
    return value.data_ptr()
