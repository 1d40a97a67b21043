"""The planner sizes more than the engine runs. This says where the engine ends."""

from collections.abc import Iterator

from xpu_llm.spec.formats import FLOAT_DTYPES, Precision
from xpu_llm.spec.model import ModelSpec, OtherScaling
from xpu_llm.spec.run import Limits

_SERVED_FAMILIES = ("llama", "qwen2")


def trims_windows(model: ModelSpec) -> bool:
    """The engine has one cache group, so where it serves the family a windowed layer keeps every block."""
    return model.family not in _SERVED_FAMILIES


def engine_gaps(model: ModelSpec, precision: Precision, limits: Limits) -> Iterator[str]:
    """What a run asks for that the engine lacks, each with what it has instead."""
    if model.family not in _SERVED_FAMILIES:
        yield f"the {model.family} family (supported: LlamaForCausalLM, Qwen2ForCausalLM)"
    else:
        if model.activation != "silu":
            yield f"hidden_act {model.activation} (supported: silu)"
        for attention, _ in set(model.dense_attention_layers()):
            if isinstance(scaling := attention.rope.scaling, OtherScaling):
                yield f"rope type {scaling.kind} (supported: default, dynamic, linear, llama3, yarn)"
            if attention.rope.width != attention.head_dim:
                yield "a partial_rotary_factor other than 1"
    if model.stored is not None and not model.stored.is_ours:
        yield f"a checkpoint already quantized with {model.stored.layers.name} (use its float original)"
    if precision.kv_dtype not in FLOAT_DTYPES:
        yield f"a KV cache in {precision.kv_dtype} (supported: {', '.join(FLOAT_DTYPES)})"
    if limits.split.ranks > 1:
        yield "tensor or pipeline parallelism"
