"""Every buffer that a rank holds. The planner sums this table, and the engine allocates from it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from xpu_llm.base.run import Limits, ParallelConfig
from xpu_llm.base.sizes import GIB, LOAD_SLICE_ELEMENTS
from xpu_llm.layers.weight import Weight
from xpu_llm.memory import reserves
from xpu_llm.memory.buffer import Buffer, Kind, Lifetime, Place
from xpu_llm.memory.buffers import activations, offloaded
from xpu_llm.memory.buffers.adapters import adapter_buffers
from xpu_llm.memory.buffers.caches import cache_buffers
from xpu_llm.memory.buffers.sample_run import sample_run_bytes
from xpu_llm.memory.buffers.vision import vision_buffers
from xpu_llm.memory.second_tier import SecondTierSizes
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import ShardShape, shard_shapes
from xpu_llm.spec.speculation import DraftSpec
from xpu_llm.spec.weights import end_weights, layer_weights

DRAFT_PREFIX = "draft."
_TENSORS_PER_QUANTIZED_MATRIX = 3  # codes, scales and zero points
_MOST_DEFAULT_SWAP_BYTES = 4 * GIB


def buffers(
    model: ModelSpec, precision: Precision, shard: ShardShape, limits: Limits, traits: BackendTraits
) -> list[Buffer]:
    dtype = traits.activation_dtype(precision)
    table = [
        *_weights(model, precision, shard, traits, limits.max_allocation_bytes),
        *(buffer for _, buffer in cache_buffers(precision, shard, limits, traits)),
        *activations.step_buffers(model, shard, limits, dtype),
        *activations.reordering_buffers(model, precision, shard, limits, dtype),
        *(activations.head_buffers(model, shard, limits, dtype) if shard.last and not model.pools else ()),
        *(activations.pooling_buffers(model, limits) if shard.last and model.pools else ()),
        *adapter_buffers(model, precision, shard, limits),
        *activations.op_buffers(model, precision, shard, limits, traits),
        *offloaded.buffers(model, precision, shard, limits, traits),
        *reserves.of_rank(limits, traits),
        *(reserves.of_mtp(limits, traits) if model.mtp_layers else ()),
    ]
    if model.vision and shard.first:
        table += vision_buffers(model.vision, precision, limits, traits)
        table += activations.image_buffers(model, 1 + model.vision.deepstack, limits, dtype)
    if precision.has_rotated and model.takes_low_bit:
        table.append(_sample_run(model, limits, traits, table))
    if limits.swaps:
        cache_bytes = sum(b.bytes * len(b.layers) for b in table if b.kind in (Kind.KV_CACHE, Kind.STATE))
        size = min(cache_bytes, _MOST_DEFAULT_SWAP_BYTES) if limits.swap_bytes is None else limits.swap_bytes
        table.append(Buffer("swap", Kind.SWAP, (size,), place=Place.HOST))
    if limits.second_tier_bytes:
        table.append(SecondTierSizes(model, precision, limits, traits).buffer(shard))
    if limits.swaps or limits.second_tier_bytes:
        table += activations.copy_buffers(limits)
    return table


def _sample_run(model: ModelSpec, limits: Limits, traits: BackendTraits, table: list[Buffer]) -> Buffer:
    """What it takes beyond the buffers that will later be in the host's memory."""
    later = sum(
        buffer.bytes * (len(buffer.layers) or 1)
        for buffer in table
        if buffer.is_engines and (buffer.place is Place.HOST or not traits.on_gpu)
    )
    size = max(0, sample_run_bytes(model, limits.threads) - later)
    return Buffer("sample run", Kind.RESERVE, (size,), lifetime=Lifetime.LOAD, place=Place.HOST)


def draft_buffers(draft: DraftSpec, run: Limits, traits: BackendTraits) -> Iterator[Buffer]:
    """What the draft model adds to the first rank. It shares the process, and loads and runs in its turn."""
    limits, (shard,) = draft.limits(run), shard_shapes(draft.model, draft.precision, ParallelConfig())
    for buffer in buffers(draft.model, draft.precision, shard, limits, traits):
        if buffer.kind is not Kind.RESERVE and buffer.lifetime is Lifetime.RUN:
            yield replace(buffer, name=DRAFT_PREFIX + buffer.name)
    yield from reserves.of_draft(draft.model, limits, traits)


def kv_bytes_per_token(precision: Precision, shard: ShardShape) -> int:
    """For a token that is inside every window."""
    return sum(
        layer.mixer.kv_bytes_per_token(precision.kv_dtype) * len(at) for layer, at in shard.layers.items()
    )


def weight_bytes_per_token(model: ModelSpec, precision: Precision, shard: ShardShape) -> int:
    """What one user's decoding step reads: the routed experts only, and no separate embedding."""
    return round(
        sum(
            weight.format.matrix_bytes(weight.rows, weight.columns)
            * (weight.experts or weight.heads or 1)
            * weight.share_read
            * (len(layers) or 1)
            for weight, layers in _shard_weights(model, precision, shard)
            if weight.format is not None
        )
    )


def _shard_weights(
    model: ModelSpec, precision: Precision, shard: ShardShape
) -> Iterator[tuple[Weight, tuple[int, ...]]]:
    for weight in end_weights(model, precision, shard.vocab_rows, shard.first, shard.last):
        yield weight, ()
    for layer, indices in shard.layers.items():
        for weight in layer_weights(layer, model.hidden_size, precision):
            yield weight, indices


@lru_cache(maxsize=256)
def _weights(
    model: ModelSpec, precision: Precision, shard: ShardShape, traits: BackendTraits, most_bytes: int | None
) -> list[Buffer]:
    """The weights, and what it takes to load them."""
    table: list[Buffer] = []
    slice_elements, expert_tensors, widest_rotated = LOAD_SLICE_ELEMENTS, 0, 0
    for weight, layers in _shard_weights(model, precision, shard):
        slice_elements = max(slice_elements, weight.columns)
        expert_tensors += weight.experts * len(weight.parts) * len(layers)
        place = Place.HOST if weight.cpu_rows else Place.DEVICE
        entry = partial(Buffer, kind=Kind.WEIGHTS, layers=layers)
        if weight.format is None:
            # Experts that the CPU computes may be streamed too, so both memories have their biases.
            is_in_both = weight.experts and weight.cpu_rows
            places = (
                {weight.name: Place.DEVICE, weight.cpu_name: place} if is_in_both else {weight.name: place}
            )
            table += (
                entry(name, shape=(weight.held_rows,), dtype="float32", place=at)
                for name, at in places.items()
            )
        else:
            for name, rows in weight.slabs(most_bytes).items():
                size = traits.matrix_bytes(weight.format, len(rows), weight.columns)
                table.append(entry(name, shape=(size,)))
            if weight.cpu_rows and traits.host:
                size = traits.host.matrix_bytes(weight.format, weight.cpu_rows, weight.columns)
                table.append(entry(weight.cpu_name, shape=(size,), place=place))
        if weight.is_rotated:
            widest_rotated = max(widest_rotated, weight.columns)
            scales = partial(entry, shape=(weight.column_scale_rows, weight.columns), dtype="float32")
            if weight.experts or not weight.cpu_rows:
                table.append(scales(weight.column_scales_name(on_cpu=False)))
            if weight.cpu_rows:
                table.append(scales(weight.column_scales_name(on_cpu=True), place=place))
        if weight.is_permuted:
            table.append(entry(weight.order_name, shape=(weight.columns,), dtype="int32", place=place))
    if model.stored is not None and not model.stored.is_ours:
        expert_tensors *= _TENSORS_PER_QUANTIZED_MATRIX
    staging = Buffer(
        "load.slice", Kind.ACTIVATIONS, (4 * slice_elements,), lifetime=Lifetime.LOAD, place=Place.HOST
    )
    return [
        *table,
        staging,
        reserves.quantizer(slice_elements, widest_rotated),
        *reserves.of_experts(expert_tensors),
    ]
