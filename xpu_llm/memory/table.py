"""Every buffer that a run holds. The planner sums this table, and the engine allocates from it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

from xpu_llm.memory import reserves
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.formats import Precision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.run import MAX_ALTERNATIVES, Limits
from xpu_llm.spec.sizes import DTYPE_BYTES, round_up
from xpu_llm.spec.weights import layer_buffer_name, model_weights

# The loader converts so many weights at a time: few enough to stay in the processor's cache.
LOAD_SLICE_ELEMENTS = 1 << 19


class Kind(Enum):
    WEIGHTS = "weights"
    KV_CACHE = "KV cache"
    ACTIVATIONS = "activations"
    RESERVE = "reserve"  # counted, but allocated by someone else


class Lifetime(Enum):
    LOAD = "load"
    SERVE = "serve"


class Place(Enum):
    DEVICE = "device"
    HOST = "host"


@dataclass(frozen=True)
class Buffer:
    name: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str = "uint8"
    lifetime: Lifetime = Lifetime.SERVE
    place: Place = Place.DEVICE
    rank: int = 0

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


def total_bytes(table: Iterable[Buffer], traits: BackendTraits) -> int:
    return sum(round_up(buffer.bytes, traits.alignment_bytes) for buffer in table)


def buffers(model: ModelSpec, precision: Precision, limits: Limits, traits: BackendTraits) -> list[Buffer]:
    return [
        *_weights(model, precision, traits),
        *_caches(model, precision, limits, traits),
        *_step(model, limits, traits),
        *_head(model, limits, traits),
        _scratch(model, precision, limits, traits),
        *_loading(model, precision),
        *_reserves(model, limits, traits),
    ]


def kv_bytes_per_token(model: ModelSpec, precision: Precision) -> int:
    elements = sum(2 * attention.kv_width for attention, _ in model.dense_attention_layers())
    return elements * DTYPE_BYTES[precision.kv_dtype]


def weight_bytes_per_token(model: ModelSpec, precision: Precision) -> int:
    """What one decoding step reads: every matrix, but of a separate embedding only a row."""
    weights = (w for w in model_weights(model, precision) if w.name != "embedding" or model.tied_head)
    return sum(w.rows * w.format.row_bytes(w.columns) for w in weights if w.format is not None)


def _weights(model: ModelSpec, precision: Precision, traits: BackendTraits) -> Iterator[Buffer]:
    for weight in model_weights(model, precision):
        if weight.format is None:
            yield Buffer(weight.buffer_name, Kind.WEIGHTS, (weight.rows,), "float32")
        else:
            size = traits.matrix_bytes(weight.format, weight.rows, weight.columns)
            yield Buffer(weight.buffer_name, Kind.WEIGHTS, (size,))


def _caches(
    model: ModelSpec, precision: Precision, limits: Limits, traits: BackendTraits
) -> Iterator[Buffer]:
    for index, (attention, _) in enumerate(model.dense_attention_layers()):
        shape = (2, attention.kv_heads, traits.cache_slots(limits.kv_tokens), attention.head_dim)
        yield Buffer(layer_buffer_name(index, "kv_cache"), Kind.KV_CACHE, shape, precision.kv_dtype)


def _activation_widths(model: ModelSpec) -> dict[str, int]:
    layers = model.dense_attention_layers()
    return {
        "hidden": model.hidden_size,
        "normed": model.hidden_size,
        # Attention and the feed-forward network take turns with these two.
        "projected": max(max(attention.qkv_width, 2 * dense.width) for attention, dense in layers),
        "mixed": max(max(attention.query_width, dense.width) for attention, dense in layers),
    }


def _activations(prefix: str, dtype: str, **shapes: tuple[int, ...]) -> Iterator[Buffer]:
    return (Buffer(f"{prefix}.{name}", Kind.ACTIVATIONS, shape, dtype) for name, shape in shapes.items())


def _step(model: ModelSpec, limits: Limits, traits: BackendTraits) -> Iterator[Buffer]:
    tokens, sequences = limits.max_num_batched_tokens, limits.sequences_per_step
    yield from _activations(
        "batch",
        "int32",
        token_count=(1,),
        token_ids=(tokens,),
        positions=(tokens,),
        slots=(tokens,),
        sequence_count=(1,),
        query_starts=(sequences + 1,),
        block_tables=(sequences, limits.blocks_per_request),
    )
    shapes = {name: (tokens, width) for name, width in _activation_widths(model).items()}
    yield from _activations("step", traits.activation_dtype, **shapes)
    for index, rope in enumerate(model.ropes):
        yield Buffer(f"rope.{index}", Kind.ACTIVATIONS, (limits.max_model_len, rope.width), "float32")


def _head(model: ModelSpec, limits: Limits, traits: BackendTraits) -> Iterator[Buffer]:
    rows = limits.logit_rows
    each, top = (rows,), (rows, MAX_ALTERNATIVES)
    yield from _activations("head", traits.activation_dtype, hidden=(rows, model.hidden_size))
    yield from _activations("head", "float32", logits=(rows, model.vocab_size))
    yield from _activations("head", "int32", count=(1,), rows=each, tokens=each)
    yield from _activations(
        "sampling",
        "float32",
        temperature=each,
        top_p=each,
        min_p=each,
        uniform=each,
        repetition_penalty=each,
        presence_penalty=each,
        frequency_penalty=each,
    )
    yield from _activations(
        "sampling",
        "int32",
        top_k=each,
        history=(rows, limits.max_model_len),
        history_length=each,
        prompt_length=each,
        given_token=each,
    )
    yield from _activations("scores", "int32", alternatives=each, top_tokens=top)
    yield from _activations("scores", "float32", chosen=each, top_values=top)


def _scratch(model: ModelSpec, precision: Precision, limits: Limits, traits: BackendTraits) -> Buffer:
    sizes = [
        traits.sample_scratch_bytes(model.vocab_size, limits),
        traits.linear_scratch_bytes(precision.vocabulary, limits.logit_rows, model.hidden_size),
    ]
    for attention, dense in set(model.dense_attention_layers()):
        columns = max(model.hidden_size, attention.query_width, dense.width)
        sizes.append(traits.linear_scratch_bytes(precision.layers, limits.max_num_batched_tokens, columns))
        sizes.append(traits.attention_scratch_bytes(attention, limits))
    return Buffer("scratch", Kind.ACTIVATIONS, (max(sizes),))


def _loading(model: ModelSpec, precision: Precision) -> Iterator[Buffer]:
    elements = max(LOAD_SLICE_ELEMENTS, *(weight.columns for weight in model_weights(model, precision)))
    yield Buffer("load.slice", Kind.ACTIVATIONS, (4 * elements,), lifetime=Lifetime.LOAD, place=Place.HOST)
    temporaries = (reserves.QUANTIZER_BYTES_PER_ELEMENT * elements,)
    yield Buffer("load.quantizer", Kind.RESERVE, temporaries, lifetime=Lifetime.LOAD, place=Place.HOST)


def _reserves(model: ModelSpec, limits: Limits, traits: BackendTraits) -> Iterator[Buffer]:
    for name, size in reserves.host_reserves(model, limits).items():
        yield Buffer(name, Kind.RESERVE, (size,), place=Place.HOST)
    widest = max(_activation_widths(model).values())
    attentions = {attention for attention, _ in model.dense_attention_layers()}
    temporaries = max(traits.temporary_bytes(widest, attention, limits) for attention in attentions)
    yield Buffer("op temporaries", Kind.RESERVE, (temporaries,))
