"""The table's buffers for LoRA adapters. Each part of a matrix has room for all, at their highest rank."""

from collections.abc import Iterator
from functools import partial

from xpu_llm.base.run import Limits
from xpu_llm.memory.buffer import Buffer, Flow, Kind, Place
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import ShardShape
from xpu_llm.spec.weights import layer_weights


def adapter_buffers(
    model: ModelSpec, precision: Precision, shard: ShardShape, limits: Limits
) -> Iterator[Buffer]:
    if not (count := len(model.adapters)):
        return
    yield Buffer("batch.adapters", Kind.ACTIVATIONS, (limits.max_num_batched_tokens,), "int32", flow=Flow.IN)
    for layer, indices in shard.layers.items():
        ranks, place = dict(layer.low_ranks), Place.HOST if layer.is_on_cpu else Place.DEVICE
        entry = partial(Buffer, kind=Kind.WEIGHTS, dtype=precision.dtype, place=place, layers=indices)
        for weight in layer_weights(layer, model.hidden_size, precision):
            for part in (part for part in weight.parts if part in ranks):
                yield entry(f"lora.{part}.ranks", shape=(count,), dtype="int32")
                yield entry(f"lora.{part}.down", shape=(count, ranks[part], weight.columns))
                yield entry(f"lora.{part}.up", shape=(count, ranks[part], weight.parts[part]))
