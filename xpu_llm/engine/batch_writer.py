"""Writes a step's plan into the buffers that the ops read."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from xpu_llm.backends.interface import NO_BLOCK, Batch, StateBatch
from xpu_llm.engine.sampler import fill
from xpu_llm.models.decoder import Decoder
from xpu_llm.scheduler.step_plan import Row, StateBlocks
from xpu_llm.spec.caches import short_context


def write_batch(decoder: Decoder, rows: Sequence[Row], chosen: Mapping[int, Sequence[int]]) -> None:
    """`chosen` has the tokens of the step before."""
    token_ids = [token for row in rows for token in row.token_ids or chosen[row.request_id]]
    if decoder.portion.split.tensor > 1:
        own = decoder.portion.vocabulary
        token_ids = [token - own.start if token in own else len(own) for token in token_ids]
    values = {
        "token_count": [len(token_ids)],
        "token_ids": token_ids,
        "positions": [position for row in rows for position in range(row.start, row.end)],
        "sequence_count": [len(rows)],
        "query_starts": [0, *accumulate(row.length for row in rows)],
    }
    if short := short_context(decoder.model, decoder.limits):
        values["rope_rows"] = [short * row.is_long + at for row in rows for at in range(row.start, row.end)]
    for name, content in values.items():
        fill(decoder.tensors[f"batch.{name}"], content)
    for group, batch in enumerate(decoder.batches.values()):
        if isinstance(batch, Batch):
            _write_tables(batch, rows, group, decoder.limits.block_size)
        else:
            _write_states(batch, rows, group)


def _write_tables(batch: Batch, rows: Sequence[Row], group: int, block_size: int) -> None:
    slots: list[int] = []
    tables = batch.block_tables.numpy()
    for sequence, row in enumerate(rows):
        table = row.blocks[group]
        assert isinstance(table, tuple)
        tables[sequence, : len(table)] = table
        slots += (table[at // block_size] * block_size + at % block_size for at in range(row.start, row.end))
    fill(batch.slots, slots)


def _write_states(batch: StateBatch, rows: Sequence[Row], group: int) -> None:
    sources, targets, snapshots = [], [], []
    for row in rows:
        blocks = row.blocks[group]
        assert isinstance(blocks, StateBlocks)
        sources.append(NO_BLOCK if blocks.source is None else blocks.source)
        targets.append(blocks.target)
        wanted = dict(blocks.snapshots)
        snapshots += [wanted.get(position + 1, NO_BLOCK) for position in range(row.start, row.end)]
    fill(batch.sources, sources)
    fill(batch.targets, targets)
    fill(batch.snapshots, snapshots)
