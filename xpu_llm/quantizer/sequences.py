"""The quantizer's token sequences: sampling them from the model, and placing one in the decoder's batch."""

from collections.abc import Callable, Sequence

from xpu_llm.base.errors import InputError
from xpu_llm.base.sampling import Sampling
from xpu_llm.engine.batch_writer import BatchWriter
from xpu_llm.engine.core import Engine
from xpu_llm.ipc.messages import EngineRequest, Submit
from xpu_llm.layers.caches import PagedCache
from xpu_llm.models.decoder import Decoder
from xpu_llm.scheduler.step_plan import Row, StateBlocks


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


def write_sequence(decoder: Decoder, tokens: Sequence[int]) -> None:
    """As the batch's only one, from empty caches."""
    table = tuple(range(decoder.limits.blocks_per_request))
    blocks = tuple(table if isinstance(c, PagedCache) else StateBlocks(None, 0) for c in decoder.batches)
    is_long = len(tokens) > (decoder.model.short_context_within(decoder.limits) or len(tokens))
    row = Row(0, 0, len(tokens), tuple(tokens), blocks, range(0), samples=False, is_long=is_long)
    BatchWriter(decoder).write([row], {})
