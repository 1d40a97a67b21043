"""Each op by itself."""

from collections.abc import Callable, Iterator

from xpu_llm.backends.calls import Call
from xpu_llm.backends.opencl.lowering import attention, low_rank, products, rows
from xpu_llm.backends.opencl.lowering.launch import Launch
from xpu_llm.backends.opencl.lowering.step import Step

_LOWERINGS: dict[str, Callable[[Call, Step], Iterator[Launch]]] = {
    "embed": products.embed,
    "linear": products.linear,
    "experts": products.experts,
    "rope_store": attention.rope_store,
    "attention": attention.attention,
    "add_low_rank": low_rank.add_low_rank,
    "gather_rows": rows.gather_rows,
    "gather_columns": rows.gather_columns,
    "pool_rows": rows.pool_rows,
    "norm": rows.norm,
    "layer_norm": rows.layer_norm,
    "activate": rows.activate,
    "clamp": rows.clamp,
    "gated_activation": rows.gated_activation,
    "soft_cap": rows.soft_cap,
    "add": rows.add,
    "scale": rows.scale,
    "route": rows.route,
    "multiply_heads": rows.multiply_heads,
    "selective_scan": rows.selective_scan,
    "convolve": rows.convolve,
    "delta_rule": rows.delta_rule,
    "sample": rows.sample,
    "log_probabilities": rows.log_probabilities,
}
OPS_WITH_VARIANTS = ("linear", "experts", "attention")


def lower(call: Call, step: Step) -> Iterator[Launch]:
    return _LOWERINGS[call.op](call, step)


def suits_dpas(call: Call) -> bool:
    if call.op in ("linear", "experts"):
        weight = call.operands["weight" if call.op == "linear" else "gate_up"]
        return products.suits_dpas(weight.format, call.operands["x"].dtype)
    return call.op == "attention" and attention.suits_dpas(call)
