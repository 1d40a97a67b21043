"""The planner sizes more than the engine runs. This says where the engine ends."""

from collections.abc import Iterator

from xpu_llm.layers.rope import OtherScaling
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec

_ROPE_TYPES = "default, dynamic, linear, llama3, longrope, proportional, yarn"
SERVED = ", ".join(
    family.architecture
    + ("ForConditionalGeneration" if "_vl" in name or name == "muse_glimmer" else "ForCausalLM")
    if family.generates
    else f"{family.architecture}Model"
    for name, family in FAMILIES.items()
)
_SPARSE_ATTENTION = "DeepSeek's sparse attention, which picks keys with an indexer (index_topk)"
# What some others would need, by model_type.
LACKING = {
    "deepseek_v32": _SPARSE_ATTENTION,
    "glm_moe_dsa": _SPARSE_ATTENTION,
    "deepseek_v4": "compressed attention (compress_ratios) and hyper-connections (hc_mult)",
    "minicpm3": "latent attention with longrope, and MiniCPM's scales (scale_emb, scale_depth)",
    "chatglm": "ChatGLM's own config keys and tensor names. Glm4ForCausalLM, from GLM-4-0414 on, is served",
}


def engine_gaps(model: ModelSpec) -> Iterator[str]:
    """What a run asks for that the engine lacks, each with what it has instead."""
    yield from model.unsupported
    for rope in model.ropes:
        if isinstance(rope.scaling, OtherScaling):
            yield f"rope type {rope.scaling.kind} (supported: {_ROPE_TYPES})"
