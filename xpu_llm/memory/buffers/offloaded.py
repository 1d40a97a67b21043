"""The table's buffers for computing offloaded weights, on the CPU and on the GPU."""

from collections.abc import Iterator
from dataclasses import replace

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import MIB
from xpu_llm.layers.weight import Weight
from xpu_llm.memory.buffer import Buffer, Kind, Lifetime, Place
from xpu_llm.memory.buffers import activations
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import ShardShape
from xpu_llm.spec.weights import layer_weights

CPU_PREFIX = "cpu."
LEAST_STREAMED_TOKENS = 32
EXCHANGED_ELEMENTS = 1 << 21  # at a time, when two experts trade places
_EXCHANGE_BYTES_PER_ELEMENT = 24
_MOST_STREAMED_BYTES = 128 * MIB  # at a time, unless one expert is larger


def buffers(
    model: ModelSpec, precision: Precision, shard: ShardShape, limits: Limits, traits: BackendTraits
) -> Iterator[Buffer]:
    layers = {layer: at for layer, at in shard.layers.items() if layer.is_on_cpu or layer.cpu_experts}
    if not layers:
        return
    assert traits.host is not None
    shard, rows = (
        replace(shard, layers=layers, last=False),
        (limits.max_num_batched_tokens, model.hidden_size),
    )
    on_cpu = [
        Buffer("staged", Kind.ACTIVATIONS, rows, traits.activation_dtype(precision)),
        *activations.op_buffers(model, precision, shard, limits, traits.host),
    ]
    step = activations.step_buffers(model, shard, limits, "float32")
    if limits.parallel.offload.layers:
        on_cpu += (buffer for buffer in step if buffer.name.startswith(("step.", "rope.")))
        on_cpu += activations.reordering_buffers(model, precision, shard, limits, "float32")
    else:
        on_cpu += (buffer for buffer in step if buffer.name in ("step.hidden", "step.normed", "step.scores"))
        yield Buffer("step.offloaded", Kind.ACTIVATIONS, rows, "float32")
        size = _EXCHANGE_BYTES_PER_ELEMENT * EXCHANGED_ELEMENTS
        yield Buffer("moving experts", Kind.RESERVE, (size,), lifetime=Lifetime.SERVE, place=Place.HOST)
    yield from (replace(buffer, name=CPU_PREFIX + buffer.name, place=Place.HOST) for buffer in on_cpu)
    if limits.parallel.offload.streams:
        yield from _stream_buffers(model, precision, shard, traits, traits.host)


def _stream_buffers(
    model: ModelSpec, precision: Precision, shard: ShardShape, gpu: BackendTraits, cpu: BackendTraits
) -> Iterator[Buffer]:
    # A second queue fills the first one, which must therefore share its allocation with no other.
    arrived_bytes, packed_bytes = gpu.own_allocation_bytes or 0, 0
    for layer in shard.layers:
        weights = [weight for weight in layer_weights(layer, model.hidden_size, precision) if weight.experts]
        count = min(layer.cpu_experts, max(1, _MOST_STREAMED_BYTES // expert_bytes(weights, cpu)))
        arrived_bytes = max(arrived_bytes, count * expert_bytes(weights, cpu))
        packed_bytes = max(packed_bytes, count * expert_bytes(weights, gpu))
    yield Buffer("stream.arrived", Kind.ACTIVATIONS, (arrived_bytes,))
    yield Buffer("stream.packed", Kind.ACTIVATIONS, (packed_bytes,))


def expert_bytes(weights: list[Weight], traits: BackendTraits) -> int:
    """Of one expert among a layer's weights."""
    return sum(
        traits.matrix_bytes(w.format, w.expert_stride, w.columns) for w in weights if w.experts and w.format
    )
