"""The structures of csrc/abi.h, field by field."""

import ctypes
from typing import Any

from xpu_llm.base.sampling import SAMPLING_FIELDS

ENCODINGS = {
    name: value
    for value, name in enumerate(
        ["float32", "float16", "bfloat16", "integer", "table", "fp8_e4m3", "fp8_e5m2"]
    )
}

CACHE_ENCODINGS = ENCODINGS | {
    "int8": ENCODINGS["integer"],
    "float8_e4m3fn": ENCODINGS["fp8_e4m3"],
    "float8_e5m2": ENCODINGS["fp8_e5m2"],
}

ACTIVATIONS = {name: value for value, name in enumerate(["silu", "gelu_tanh", "sigmoid"])}

_INT = ctypes.c_int64
_REAL = ctypes.c_double
_POINTER = ctypes.c_void_p


def _structure(**fields: Any) -> type[ctypes.Structure]:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Matrix = _structure(
    data=_POINTER,
    encoding=_INT,
    rows=_INT,
    columns=_INT,
    group_size=_INT,
    bits=_INT,
    has_minimum=_INT,
    levels=_POINTER,
)
Cache = _structure(data=_POINTER, encoding=_INT, heads=_INT, slots=_INT, head_dim=_INT)
Rows = _structure(data=_POINTER, stride=_INT)
StateBatch = _structure(
    sequence_count=_POINTER, query_starts=_POINTER, sources=_POINTER, targets=_POINTER, snapshots=_POINTER
)
Call = _structure(op=_POINTER, args=_POINTER)

OP_ARGUMENTS = {
    "embed": _structure(
        count=_POINTER, token_ids=_POINTER, table=Matrix, out=_POINTER, scale=_REAL, first=_INT
    ),
    "gather_rows": _structure(count=_POINTER, indices=_POINTER, x=_POINTER, width=_INT, out=_POINTER),
    "gather_columns": _structure(count=_POINTER, indices=_POINTER, x=_POINTER, width=_INT, out=_POINTER),
    "norm": _structure(
        count=_POINTER,
        x=Rows,
        weight=_POINTER,
        width=_INT,
        stretches=_INT,
        epsilon=_REAL,
        accumulate=_INT,
        out=Rows,
    ),
    "linear": _structure(
        count=_POINTER,
        x=_POINTER,
        weight=Matrix,
        bias=_POINTER,
        accumulate=_INT,
        scratch=_POINTER,
        out=_POINTER,
        out_stride=_INT,
    ),
    "gated_activation": _structure(
        count=_POINTER, gate=Rows, has_one_gate=_INT, up=Rows, activation=_INT, width=_INT, out=_POINTER
    ),
    "soft_cap": _structure(count=_POINTER, logits=_POINTER, width=_INT, cap=_REAL),
    "experts": _structure(
        count=_POINTER,
        x=_POINTER,
        scores=Rows,
        experts=_INT,
        first_held=_INT,
        held=_INT,
        active=_INT,
        renormalizes=_INT,
        activation=_INT,
        gate_up=Matrix,
        down=Matrix,
        capacity=_INT,
        scratch=_POINTER,
        out=_POINTER,
    ),
    "convolve": _structure(batch=StateBatch, x=Rows, taps=Matrix, tails=_POINTER, out=_POINTER),
    "delta_rule": _structure(
        batch=StateBatch,
        key_heads=_INT,
        value_heads=_INT,
        key_dim=_INT,
        value_dim=_INT,
        qkv=_POINTER,
        rates=_POINTER,
        decay=_POINTER,
        states=_POINTER,
        out=_POINTER,
    ),
    "rope_store": _structure(
        count=_POINTER,
        positions=_POINTER,
        slots=_POINTER,
        cos_sin=_POINTER,
        query_heads=_INT,
        rope_width=_INT,
        qkv=Rows,
        cache=Cache,
    ),
    "attention": _structure(
        sequence_count=_POINTER,
        query_starts=_POINTER,
        positions=_POINTER,
        block_tables=_POINTER,
        blocks_per_table=_INT,
        block_size=_INT,
        query_heads=_INT,
        window=_INT,
        scale=_REAL,
        cap=_REAL,
        qkv=Rows,
        cache=Cache,
        scratch=_POINTER,
        out=_POINTER,
    ),
    "copy_blocks": _structure(
        count=_POINTER,
        source_blocks=_POINTER,
        target_blocks=_POINTER,
        block_size=_INT,
        source=Cache,
        target=Cache,
    ),
    "sample": _structure(
        count=_POINTER,
        logits=_POINTER,
        vocabulary=_INT,
        **dict.fromkeys(SAMPLING_FIELDS, _POINTER),
        uniform=_POINTER,
        history=_POINTER,
        history_capacity=_INT,
        history_length=_POINTER,
        prompt_length=_POINTER,
        given_token=_POINTER,
        bias_count=_POINTER,
        bias_tokens=_POINTER,
        bias_values=_POINTER,
        bias_capacity=_INT,
        has_mask=_POINTER,
        mask=_POINTER,
        scratch=_POINTER,
        tokens=_POINTER,
    ),
    "log_probabilities": _structure(
        count=_POINTER,
        logits=_POINTER,
        vocabulary=_INT,
        tokens=_POINTER,
        top_logprobs=_POINTER,
        max_logprobs=_INT,
        chosen=_POINTER,
        top_tokens=_POINTER,
        top_values=_POINTER,
    ),
    "quantize": _structure(
        weights=_POINTER, encoding=_INT, groups=_INT, group_size=_INT, bits=_INT, out=_POINTER
    ),
}

# The other exported functions: result type, then argument types.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "xl_supports": (_INT, ctypes.c_char_p),
    "xl_pool_create": (_POINTER, _INT, _POINTER, _POINTER),
    "xl_pool_destroy": (None, _POINTER),
    "xl_replay": (None, _POINTER, _POINTER, _INT),
    "xl_read_memory": (_INT, _POINTER, _POINTER, _INT),
    "xl_linear_scratch_bytes": (_INT, _INT, _INT),
    "xl_attention_scratch_bytes": (_INT, _INT, _INT, _INT),
    "xl_experts_scratch_bytes": (_INT, _INT, _INT, _INT, _INT),
    "xl_sample_scratch_bytes": (_INT, _INT, _INT),
}
