"""Samples the quantizer's token sequences from the model."""

from collections.abc import Callable, Sequence

from xpu_llm.base.errors import InputError
from xpu_llm.base.sampling import Sampling
from xpu_llm.engine.core import Engine
from xpu_llm.ipc.messages import EngineRequest, Submit


def continued(
    engine: Engine, openings: Sequence[Sequence[int]], length: int, on_progress: Callable[[float], None]
) -> list[list[int]]:
    """Each opening, with sampled tokens up to `length`. Its place is its seed."""
    sequences = [list(opening) for opening in openings]
    for index, opening in enumerate(openings):
        if missing := length - len(opening):
            engine.submit(
                Submit(index, EngineRequest(opening, missing, Sampling(temperature=1.0, seed=index)))
            )
    while engine.busy:
        engine.launch()
        for output in engine.collect():
            if output.error:
                raise InputError("The model's logits are NaN or infinite. The checkpoint may be damaged.")
            sequences[output.request_id] += (token.id for token in output.generated)
        on_progress(sum(map(len, sequences)) / (length * len(sequences)))
    return sequences
