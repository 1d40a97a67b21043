"""The ops that are the same in every variant."""

from collections.abc import Iterator

from xpu_llm.backends.calls import Call
from xpu_llm.backends.opencl.lowering.formats import format_defines
from xpu_llm.backends.opencl.lowering.launch import Argument, Launch, Scaled, Scratch, launch
from xpu_llm.backends.opencl.lowering.prepared import Prepared, preparing
from xpu_llm.backends.opencl.lowering.products import ACTIVATIONS
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.traits import SAMPLING_CHUNK, SAMPLING_CHUNK_BYTES
from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant.formats import BLOCK_COLUMNS

_ITEMS = 256
_STATE_COLUMNS = 16


def gather_rows(call: Call, step: Step) -> Iterator[Launch]:
    arguments = _operands(call, "indices", "x", "accumulate", "out")
    yield _elementwise(call, call.operands["out"].shape[1], arguments)


def gather_columns(call: Call, step: Step) -> Iterator[Launch]:
    yield _elementwise(call, call.operands["out"].shape[1], _operands(call, "indices", "x", "out"))


def pool_rows(call: Call, step: Step) -> Iterator[Launch]:
    yield _elementwise(call, call.operands["out"].shape[1], _operands(call, "starts", "ends", "x", "out"))


def activate(call: Call, step: Step) -> Iterator[Launch]:
    arguments = _operands(call, "x", "out") | {"activation": ACTIVATIONS[call.operands["activation"]]}
    yield _elementwise(call, call.operands["out"].shape[1], arguments)


def clamp(call: Call, step: Step) -> Iterator[Launch]:
    arguments = _operands(call, "x", "bounds", "out")
    yield _elementwise(call, call.operands["out"].shape[1], arguments, "clamp_rows")


def gated_activation(call: Call, step: Step) -> Iterator[Launch]:
    arguments = _operands(call, "gate", "up", "out") | {"gate_step": call.operands["gate"].shape[1] > 1}
    arguments["activation"] = ACTIVATIONS[call.operands["activation"]]
    yield _elementwise(call, call.operands["up"].shape[1], arguments)


def soft_cap(call: Call, step: Step) -> Iterator[Launch]:
    yield _elementwise(call, call.operands["logits"].shape[1], _operands(call, "logits", "cap"))


def add(call: Call, step: Step) -> Iterator[Launch]:
    yield _elementwise(call, call.operands["out"].shape[1], _operands(call, "x", "out"))


def scale(call: Call, step: Step) -> Iterator[Launch]:
    arguments = _operands(call, "x", "weight", "out") | {"weight_step": len(call.operands["weight"]) > 1}
    yield _elementwise(call, call.operands["out"].shape[1], arguments)


def route(call: Call, step: Step) -> Iterator[Launch]:
    spec, arguments = call.operands["spec"], _operands(call, "x", "offsets", "scales", "out")
    names = "uses_softmax", "logit_scale", "kept_groups", "epsilon", "factor"
    arguments |= {name: getattr(spec.routing, name) for name in names}
    arguments |= {"active": spec.active, "renormalizes": spec.renormalizes}
    defines = {"EXPERTS": spec.count, "GROUPS": spec.routing.groups}
    yield launch("experts.cl", "route", (Scaled(call.count), 1, 1), 128, defines, arguments)


def multiply_heads(call: Call, step: Step) -> Iterator[Launch]:
    x, weight, heads, out = (call.operands[name] for name in ("x", "weight", "heads", "out"))
    tokens, width = 1 if step.size.least <= 2 else 8, out.shape[1] // heads
    arguments = _operands(call, "count", "x", "rows", "out") | {
        "x_width": x.shape[1] // heads,
        "out_width": width,
    }
    arguments |= {"words": weight.storage, "head_rows": weight.rows // heads, "columns": weight.columns}
    defines = {
        **format_defines(weight.format),
        "TOKENS": tokens,
        "IN_BLOCKS": weight.columns % BLOCK_COLUMNS == 0,
    }
    groups = Scaled(call.count, 1, tokens - 1, tokens), heads, ceil_div(width, 64)
    yield launch("multiply_heads.cl", call.op, groups, 64, defines, arguments)


def norm(
    call: Call, step: Step, second: Call | None = None, following: Prepared | None = None
) -> Iterator[Launch]:
    """`second` norms the result."""
    columns, (defines, arguments) = len(call.operands["weight"]), preparing(following)
    arguments |= _operands(call, "x", "weight", "epsilon", "out", "accumulate") | {"columns": columns}
    if second is not None:
        arguments |= {"second_weight": second.operands["weight"], "second": second.operands["out"]}
    groups = Scaled(call.count), call.operands["x"].shape[1] // columns, 1
    yield launch("rowwise.cl", "norm", groups, _ITEMS if columns > 512 else 64, defines, arguments)


def layer_norm(call: Call, step: Step) -> Iterator[Launch]:
    columns = len(call.operands["weight"])
    arguments = _operands(call, "x", "weight", "bias", "epsilon", "out") | {"columns": columns}
    groups = Scaled(call.count), 1, 1
    yield launch("rowwise.cl", call.op, groups, _ITEMS if columns > 512 else 64, {}, arguments)


def convolve(call: Call, step: Step) -> Iterator[Launch]:
    taps = call.operands["taps"]
    arguments = _scanned(call, "x", "bias", "tails") | {"channels": taps.rows, "words": taps.storage}
    arguments["activation"] = ACTIVATIONS[call.operands["activation"]]
    groups = Scaled(call.operands["batch"].sequence_count), ceil_div(taps.rows, 64), 1
    defines = {**format_defines(taps.format), "TAPS": taps.columns}
    yield launch("recurrent.cl", "convolve", groups, 64, defines, arguments)


def delta_rule(call: Call, step: Step) -> Iterator[Launch]:
    yield _scan(call, call.operands["spec"].key_heads, "qkv", "rates")


def selective_scan(call: Call, step: Step) -> Iterator[Launch]:
    yield _scan(call, call.operands["spec"].groups, "x", "steps")


def _scan(call: Call, key_heads: int, *inputs: str) -> Launch:
    heads, key_dim, value_dim = call.operands["spec"].state_shape
    arguments = _scanned(call, *inputs, "decay", "states")
    arguments |= {"key_heads": key_heads, "value_heads": heads, "value_dim": value_dim}
    groups = Scaled(call.operands["batch"].sequence_count), heads, ceil_div(value_dim, _STATE_COLUMNS)
    return launch("recurrent.cl", call.op, groups, 8 * _STATE_COLUMNS, {"KEY_DIM": key_dim}, arguments)


def sample(call: Call, step: Step) -> Iterator[Launch]:
    vocabulary = call.operands["logits"].shape[1]
    chunks = ceil_div(vocabulary, SAMPLING_CHUNK)
    arguments = _operands(call, "logits", "out") | vars(call.operands["rows"]) | {"vocabulary": vocabulary}
    arguments["chunks"] = Scratch(call.operands["scratch"]).take(
        step.most_rows * chunks * SAMPLING_CHUNK_BYTES
    )
    for draws in (False, True):
        groups = Scaled(call.count), 1 if draws else chunks, 1
        yield launch("sampling.cl", "sample", groups, _ITEMS, {"DRAWS": draws}, arguments)


def log_probabilities(call: Call, step: Step) -> Iterator[Launch]:
    arguments = _operands(call, "logits", "tokens") | vars(call.operands["logprobs"])
    arguments["vocabulary"] = call.operands["logits"].shape[1]
    yield launch("sampling.cl", call.op, (Scaled(call.count), 1, 1), _ITEMS, {}, arguments)


def _operands(call: Call, *names: str) -> dict[str, Argument]:
    return {name: call.operands[name] for name in names}


def _scanned(call: Call, *names: str) -> dict[str, Argument]:
    batch, lists = call.operands["batch"], ("query_starts", "sources", "targets", "snapshots")
    return _operands(call, "out", *names) | {name: getattr(batch, name) for name in lists}


def _elementwise(call: Call, columns: int, arguments: dict[str, Argument], kernel: str = "") -> Launch:
    groups = Scaled(call.count), ceil_div(columns, _ITEMS), 1
    return launch("rowwise.cl", kernel or call.op, groups, _ITEMS, {}, arguments | {"columns": columns})
