"""Whole layers on the CPU, with their caches."""

from dataclasses import replace

from xpu_llm.backends.offloading import Action
from xpu_llm.models.offload.context import CpuContext
from xpu_llm.models.rope import fill_rope_table


def record_cpu_layers(context: CpuContext) -> Action:
    """They take the hidden states from the GPU, and put them back."""
    for index, rope in enumerate(context.shard.model.ropes):
        fill_rope_table(rope, context.tensors[f"rope.{index}"])

    def ops() -> None:
        context.ops.between(lambda: context.crossing.to_cpu(context.hidden))
        for index, layer in context.shard.layers.items():
            if layer.is_on_cpu:
                layer.forward(replace(context, layer=index))
        context.ops.between(lambda: context.crossing.to_gpu(context.hidden))

    return context.ops.record(ops)
