"""Writes a step's plan into the buffers that the ops read."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy
from numpy.typing import NDArray
from torch import Tensor

from xpu_llm.backends.ops import NO_BLOCK, Batch, StateBatch
from xpu_llm.engine.row_inputs import NO_INPUTS, RowInputs
from xpu_llm.engine.sampler import fill
from xpu_llm.layers.caches import PagedCache
from xpu_llm.models.decoder import Decoder
from xpu_llm.scheduler.step_plan import Blocks, Row, StateBlocks

_PLAIN = RowInputs()


class BatchWriter:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._short_context = decoder.model.short_context_within(decoder.limits)
        self._has_more = bool(decoder.model.adapters or decoder.model.vision or decoder.model.encoder)
        self._array = cache(Tensor.numpy)  # a GPU idles while a step is written
        # By group and row. Most tables are the very same from step to step, and need not be written.
        self._written: list[list[Blocks]] = [
            [()] * decoder.limits.sequences_per_step for _ in decoder.batches
        ]

    def write(
        self,
        rows: Sequence[Row],
        chosen: Mapping[int, Sequence[int]],
        inputs: Mapping[int, RowInputs] = NO_INPUTS,
    ) -> None:
        """`chosen` has the tokens of the step before."""
        decoder = self._decoder
        token_ids = [token for row in rows for token in row.token_ids or chosen[row.request_id]]
        self.write_tokens(token_ids)
        lengths = [row.end - row.start for row in rows]
        query_starts = [0, *accumulate(lengths)]
        sequences, positions = numpy.arange(len(rows)), numpy.array([row.start for row in rows])  # by token
        if len(token_ids) > len(rows):
            sequences = sequences.repeat(lengths)
            positions = numpy.arange(len(token_ids)) + (positions - query_starts[:-1])[sequences]
        values: dict[str, Any] = {
            "token_count": [len(token_ids)],
            "positions": positions,
            "sequence_count": [len(rows)],
            "query_starts": query_starts,
        }
        if short := self._short_context:
            values["rope_rows"] = positions + numpy.repeat([short * row.is_long for row in rows], lengths)
        if self._has_more:
            values |= self._more_values(
                [inputs.get(row.request_id, _PLAIN) for row in rows], rows, sequences, positions
            )
        for name, content in values.items():
            self._array(decoder.tensors[f"batch.{name}"])[: len(content)] = content
        for group, batch in enumerate(decoder.batches.values()):
            if isinstance(batch, Batch):
                self._write_tables(batch, rows, group, sequences, positions)
            else:
                _write_states(batch, rows, group)

    def write_tokens(self, token_ids: Sequence[int]) -> None:
        self._array(self._decoder.tensors["batch.token_ids"])[: len(token_ids)] = self._decoder.own_tokens(
            token_ids
        )

    def _more_values(
        self,
        inputs: Sequence[RowInputs],
        rows: Sequence[Row],
        sequences: NDArray[Any],
        positions: NDArray[Any],
    ) -> dict[str, Any]:
        """Of a run with adapters or images, or of an encoder. An `ImageWriter` amends them."""

        def by_token(values: Iterable[int | None], otherwise: int) -> NDArray[Any]:
            return numpy.array([otherwise if value is None else value for value in values]).take(sequences)

        model, values = self._decoder.model, dict[str, Any]()
        if model.adapters:
            values["adapters"] = by_token((own.adapter for own in inputs), -1)
        if model.vision:
            values |= {"image_rows": numpy.full(len(positions), -1), "rope_rows": positions}
            values["spans"] = positions[:, None]
        if model.encoder:
            values |= {
                "rows": range(len(positions)),
                "position_rows": positions + model.encoder.first_position,
            }
            is_second = positions >= by_token(
                (own.second_text for own in inputs), self._decoder.limits.max_model_len
            )
            values["token_types"] = is_second * (model.encoder.token_types > 1)
            values["spans"] = numpy.array([(row.start, row.end - 1) for row in rows])[sequences]
        return {name: content for name, content in values.items() if f"batch.{name}" in self._decoder.tensors}

    def _write_tables(
        self, batch: Batch, rows: Sequence[Row], group: int, sequences: NDArray[Any], positions: NDArray[Any]
    ) -> None:
        tables = self._array(batch.block_tables)
        written = self._written[group]
        size = self._decoder.limits.block_size
        for sequence, row in enumerate(rows):
            if (table := row.blocks[group]) is not written[sequence]:
                assert isinstance(table, tuple)
                tables[sequence, : len(table)] = written[sequence] = table
        blocks, offsets = numpy.divmod(positions, size)
        self._array(batch.slots)[: len(positions)] = tables[sequences, blocks] * size + offsets


def write_sequence(decoder: Decoder, tokens: Sequence[int]) -> None:
    """As the batch's only one, from empty caches."""
    table = tuple(range(decoder.limits.blocks_per_request))
    blocks = tuple(table if isinstance(c, PagedCache) else StateBlocks(None, 0) for c in decoder.batches)
    is_long = len(tokens) > (decoder.model.short_context_within(decoder.limits) or len(tokens))
    row = Row(0, 0, len(tokens), tuple(tokens), blocks, range(0), samples=False, is_long=is_long)
    BatchWriter(decoder).write([row], {})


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
