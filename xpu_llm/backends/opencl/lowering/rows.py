"""The ops that are the same in every variant."""

from collections.abc import Iterator

from xpu_llm.backends.calls import Call
from xpu_llm.backends.opencl.lowering.launch import Argument, Launch, Scaled, Scratch, launch
from xpu_llm.backends.opencl.lowering.prepared import Prepared, preparing
from xpu_llm.backends.opencl.lowering.products import ACTIVATIONS, format_defines
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.traits import SAMPLING_CHUNK, SAMPLING_CHUNK_BYTES
from xpu_llm.base.sizes import ceil_div

_ITEMS = 256
_STATE_COLUMNS = 16


def gather(call: Call, step: Step) -> Iterator[Launch]:
    yield _elementwise(call, call.operands["out"].shape[1], _operands(call, "indices", "x", "out"))


def gated_activation(call: Call, step: Step) -> Iterator[Launch]:
    arguments = _operands(call, "gate", "up", "out") | {"gate_step": call.operands["gate"].shape[1] > 1}
    arguments["activation"] = ACTIVATIONS[call.operands["activation"]]
    yield _elementwise(call, call.operands["up"].shape[1], arguments)


def soft_cap(call: Call, step: Step) -> Iterator[Launch]:
    yield _elementwise(call, call.operands["logits"].shape[1], _operands(call, "logits", "cap"))


def add(call: Call, step: Step) -> Iterator[Launch]:
    yield _elementwise(call, call.operands["out"].shape[1], _operands(call, "x", "out"))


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


def convolve(call: Call, step: Step) -> Iterator[Launch]:
    taps = call.operands["taps"]
    arguments = _scanned(call, "x", "tails") | {"channels": taps.rows, "words": taps.storage}
    groups = Scaled(call.operands["batch"].sequence_count), ceil_div(taps.rows, 64), 1
    defines = {**format_defines(taps.format), "TAPS": taps.columns}
    yield launch("recurrent.cl", "convolve", groups, 64, defines, arguments)


def delta_rule(call: Call, step: Step) -> Iterator[Launch]:
    spec, arguments = call.operands["spec"], _scanned(call, "qkv", "rates", "decay", "states")
    arguments |= {name: getattr(spec, name) for name in ("key_heads", "value_heads", "value_dim")}
    sequences = Scaled(call.operands["batch"].sequence_count)
    groups = sequences, spec.value_heads, ceil_div(spec.value_dim, _STATE_COLUMNS)
    yield launch(
        "recurrent.cl", "delta_rule", groups, 8 * _STATE_COLUMNS, {"KEY_DIM": spec.key_dim}, arguments
    )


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


def _elementwise(call: Call, columns: int, arguments: dict[str, Argument]) -> Launch:
    groups = Scaled(call.count), ceil_div(columns, _ITEMS), 1
    return launch("rowwise.cl", call.op, groups, _ITEMS, {}, arguments | {"columns": columns})
