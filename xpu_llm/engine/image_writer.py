"""Puts a step's images into its batch: their rows, their positions and their spans."""

from collections.abc import Callable, Mapping, Sequence

import numpy
import torch

from xpu_llm.base.sizes import strips
from xpu_llm.engine.row_inputs import RowInputs, TileInRow, grid
from xpu_llm.ipc.messages import ImageTile
from xpu_llm.memory.buffers.offloaded import CPU_PREFIX
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.rope import mrope_rows
from xpu_llm.scheduler.step_plan import Row

_PADDING_TOKEN = 0  # in an image token's place, as Gemma 4's per-layer embeddings have it


class ImageWriter:
    """It amends what the `BatchWriter` has written, as for text."""

    def __init__(self, decoder: Decoder, encode: Callable[[ImageTile], int] | None) -> None:
        """Only the first stage has a tower to `encode` with."""
        assert decoder.model.vision is not None
        self._decoder, self._vision, self._encode = decoder, decoder.model.vision, encode
        self._arrays = {
            name: tensor.numpy()
            for name in ("token_ids", "image_rows", "rope_rows", "spans")
            if (tensor := decoder.tensors.get(f"batch.{name}")) is not None
        }
        self._padding = decoder.own_tokens([_PADDING_TOKEN])[0]
        self._encoded = b"", 0  # the digest and the rows of what the tower holds, for a tile of several steps
        self._image_rows = 0  # in this step so far

    def write(self, rows: Sequence[Row], inputs: Mapping[int, RowInputs]) -> None:
        first, self._image_rows = 0, 0
        for row in rows:
            if (own := inputs.get(row.request_id)) is not None:
                self._write_row(row, own, first - row.start)
            first += row.length

    def _write_row(self, row: Row, inputs: RowInputs, offset: int) -> None:
        """`offset` leads from a position to its row in the step."""
        text_start = row.start
        for placed in inputs.tiles:
            tile = placed.tile
            within = range(max(tile.start, row.start), min(tile.end, row.end))
            self._shift(offset + text_start, offset + within.start, placed.rope_shift)
            text_start = within.stop
            tokens = numpy.array(row.token_ids[within.start - row.start : within.stop - row.start])
            step_rows = offset + within.start + numpy.flatnonzero(tokens == placed.token)
            if self._vision.spans:  # only ahead, since a window still bounds what a token sees behind it
                self._arrays["spans"][offset + within.start : offset + within.stop, 1] = tile.end - 1
            if self._vision.mrope:
                self._turn(placed, step_rows)
            if self._encode:
                self._arrays["token_ids"][step_rows] = self._padding
                self._arrays["image_rows"][step_rows] = self._image_rows + numpy.arange(len(step_rows))
                self._copy_rows(tile, range(placed.rows_before, placed.rows_before + len(step_rows)))
            self._image_rows += len(step_rows)
        self._shift(offset + text_start, offset + row.end, inputs.rope_shift)

    def _shift(self, first: int, end: int, shift: int) -> None:
        if shift:
            self._arrays["rope_rows"][first:end] += shift

    def _turn(self, placed: TileInRow, step_rows: numpy.ndarray) -> None:
        """An image token has three positions, and so a row of its own behind the table's."""
        decoder, index = self._decoder, torch.arange(len(step_rows)) + placed.rows_before
        across, first = grid(decoder.model, placed.tile)[1], decoder.limits.max_model_len + self._image_rows
        positions = (
            placed.tile.start + placed.rope_shift + torch.stack([0 * index, index // across, index % across])
        )
        self._arrays["rope_rows"][step_rows] = first + numpy.arange(len(step_rows))
        assert self._vision.mrope is not None
        for number, rope in enumerate(decoder.model.ropes):
            values = mrope_rows(
                rope, self._vision.mrope.sections, self._vision.mrope.is_interleaved, positions
            )
            for name in {f"rope.{number}", f"{CPU_PREFIX}rope.{number}"} & decoder.tensors.keys():
                decoder.tensors[name][first : first + len(values)] = values

    def _copy_rows(self, tile: ImageTile, rows: range) -> None:
        assert self._encode is not None
        if self._encoded[0] != tile.digest:
            self._encoded = tile.digest, self._encode(tile)
        assert rows.stop <= self._encoded[1], "the prompt has more image tokens than the tower has rows"
        output, target = self._decoder.tensors["vision.output"], self._decoder.tensors["step.images"]
        for strip in strips(rows, output.shape[1]):  # OpenCL's copies pass through the host
            first = self._image_rows + strip.start - rows.start
            target[first : first + strip.stop - strip.start] = output[strip]
