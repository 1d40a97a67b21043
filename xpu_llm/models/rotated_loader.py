"""Gives the loader a rotated matrix's column scales and bytes: as saved, as cached, or rounded now."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.cpu.rotated_rounding import RotatedRounding
from xpu_llm.base.cache_file import CacheFile, cache_folder
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import ROTATED_SLICE_ELEMENTS, strips
from xpu_llm.models.input_summaries import InputSummaries
from xpu_llm.quant.rotation import InputSummary

if TYPE_CHECKING:
    from xpu_llm.models.loader import Part

_MOST_OF_FREE_DISK = 1 / 4


class RoundedWeights:
    """Rounds float weights as the summaries suggest. That is slow, so a cache file keeps the result."""

    def __init__(self, cpu: CpuBackend, summaries: InputSummaries, file: CacheFile, size: int) -> None:
        """The file's identity must fix every strip that will be asked for, and their order."""
        self._cpu, self._summaries, self._file, self._strips = cpu, summaries, file, 0
        self._rounding: tuple[object, RotatedRounding] | None = None
        self._is_writing = False
        with suppress(OSError):
            if not len(file) and size <= _MOST_OF_FREE_DISK * shutil.disk_usage(cache_folder()).free:
                file.begin()
                self._is_writing = True

    def inputs(self, part: "Part") -> InputSummary:
        whole = self._summaries.of(part.weight, part.whole_expert)
        return whole if part.columns is None else whole.cut(part.columns)

    def encoded(self, part: "Part", rows: slice) -> Tensor:
        number, self._strips = self._strips, self._strips + 1
        if not self._is_writing and len(self._file):
            if (record := self._file.read(number)) is not None:
                return torch.frombuffer(record, dtype=torch.uint8).view(rows.stop - rows.start, -1)
            self._file.discard()
        weight = part.weight
        assert weight.format is not None
        key = weight.buffer_name, part.column_scales_row
        if self._rounding is None or self._rounding[0] != key:
            self._rounding = key, RotatedRounding(self._cpu, weight.format, self.inputs(part))
        encoded = self._rounding[1].quantize(part.stored.read(rows))
        try:
            if self._is_writing:
                self._file.append(encoded.flatten().numpy().data)
        except OSError:  # the disk is full after all
            self._file.discard()
            self._is_writing = False
        return encoded

    def finish(self) -> None:
        self._file.finish()
        self._file.close()


class RotatedLoader:
    """Without `rounded`, the checkpoint is saved in these formats, or is random."""

    def __init__(self, rounded: RoundedWeights | None = None) -> None:
        self._rounded = rounded
        self._latest: tuple[object, Tensor] | None = None

    def column_scales(self, part: "Part") -> Tensor:
        if self._rounded is not None:
            return self._rounded.inputs(part).column_scales
        weight, scales = part.weight, part.stored.column_scales()
        if scales is None:
            raise InputError(
                f"{part.source.name} is not in the format that config.json names. Save it again."
            )
        key = weight.buffer_name, part.column_scales_row
        if self._latest and self._latest[0] == key and not torch.equal(self._latest[1], scales):
            raise InputError(
                f"{part.source.name} has other column scales than the matrices that share its input. "
                "Quantize the float model again."
            )
        self._latest = key, scales
        return scales

    def encoded(self, part: "Part") -> Iterator[tuple[int, Tensor]]:
        """Each strip's first row in the weight, and its canonical bytes."""
        assert part.weight.format is not None
        for run, first_row in part.runs(part.source):
            for rows in strips(run, part.whole.columns, ROTATED_SLICE_ELEMENTS):
                yield (
                    first_row + rows.start - run.start,
                    self._rounded.encoded(part, rows)
                    if self._rounded
                    else part.stored.read_as(part.weight.format, rows),
                )
