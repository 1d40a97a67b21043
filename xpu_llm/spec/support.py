"""The planner sizes more than the engine runs. This says where the engine ends."""

from collections.abc import Iterator

from xpu_llm.layers.rope import OtherScaling
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec

_ROPE_TYPES = "default, dynamic, linear, llama3, longrope, yarn"
SERVED = ", ".join(
    family.architecture + ("ForConditionalGeneration" if "_vl" in name else "ForCausalLM")
    for name, family in FAMILIES.items()
)


def engine_gaps(model: ModelSpec) -> Iterator[str]:
    """What a run asks for that the engine lacks, each with what it has instead."""
    yield from model.unsupported
    for rope in model.ropes:
        if isinstance(rope.scaling, OtherScaling):
            yield f"rope type {rope.scaling.kind} (supported: {_ROPE_TYPES})"
