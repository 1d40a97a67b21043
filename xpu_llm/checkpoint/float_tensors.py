"""Reads a few small tensors from safetensors files without torch, for the server process."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.stored_head import read_header

Floats = NDArray[np.float32]

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy has no bfloat16


class FloatTensors:
    """A name may stand behind one more module's in the file, as pooler.dense does behind bert."""

    def __init__(self, source: ModelSource, filenames: Sequence[str]) -> None:
        self._source = source
        self._places: dict[str, tuple[str, int, Any]] = {}
        for filename in filenames:
            path = source.require(filename)
            entries, data_start = read_header(source, filename)
            if not entries:
                raise InputError(f"{path} is not a safetensors file, or it is damaged.")
            for name, entry in entries.items():
                self._places[name] = place = filename, data_start, entry
                self._places.setdefault(name.partition(".")[2], place)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def whole(self, name: str, shape: tuple[int, ...]) -> Floats:
        if (stored := self._shape(name)) != shape:
            raise self._faulty(name, f"has the shape {list(stored)}, and the config says {list(shape)}")
        return self._read(name, 0, math.prod(shape)).reshape(shape)

    def row(self, name: str, index: int, width: int) -> Floats:
        if (stored := self._shape(name))[1:] != (width,) or index >= stored[0]:
            raise self._faulty(name, f"has the shape {list(stored)}, so no row {index} of {width} values")
        return self._read(name, index * width, width)

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise InputError(
                f"{self._source.name} has no tensor {name}, which its embeddings or scores need."
            )
        try:
            entry = self._places[name][2]
            dtype, shape, _ = (
                str(entry["dtype"]),
                tuple(map(int, entry["shape"])),
                int(entry["data_offsets"][0]),
            )
        except (LookupError, TypeError, ValueError):
            raise self._faulty(name, "is damaged") from None
        if dtype not in _TYPES:
            raise self._faulty(name, f"is stored as {dtype}, and must be in floats")
        return shape

    def _read(self, name: str, first: int, count: int) -> Floats:
        filename, data_start, entry = self._places[name]
        size = (dtype := np.dtype(_TYPES[entry["dtype"]])).itemsize
        start = data_start + int(entry["data_offsets"][0]) + first * size
        if len(data := self._source.read(filename, start, count * size) or b"") != count * size:
            raise self._faulty(name, "is cut short")
        values = np.frombuffer(data, dtype)
        if entry["dtype"] == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)

    def _faulty(self, name: str, fault: str) -> InputError:
        return InputError(f"{name} in {self._places[name][0]} of {self._source.name} {fault}.")
