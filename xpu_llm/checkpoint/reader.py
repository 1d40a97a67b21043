"""Reads checkpoint tensors a few rows at a time.

The rows are read into a given buffer, not mapped: a mapped file's pages stay with the process, and
the float model is several times the size of the low-bit one.
"""

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xpu_llm.base.config_file import reject_lfs_pointer
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.saved_file import COLUMN_SCALES_SUFFIX, Contents, Encoding, read_contents
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import WeightFormat

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPES = FLOAT_TYPES | {
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
PACKED_SUFFIXES = ("qweight", "weight_packed")  # in place of a module's weight
_LENGTH_BYTES = 8
_READ_AHEAD_BYTES = 4 << 20


class StoredTensor(ABC):
    __slots__ = ()

    @abstractmethod
    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        """Floats as [rows, columns], perhaps in `buffer`. A vector has one column."""

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        """Canonical bytes."""
        return codec(format).quantize(self.read(rows, buffer))

    def is_held_in(self, format: WeightFormat) -> bool:
        """Whether `read_as` only copies bytes."""
        return False

    def column_scales(self) -> Tensor | None:
        """Float32, if it is in a rotated format."""
        return None

    def reordered(self, columns: int) -> tuple[Tensor, "StoredTensor"]:
        """An order of the columns in which each group lies together, and the tensor in that order."""
        return torch.arange(columns, dtype=torch.int32), self


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def has_prefix(self, prefix: str) -> bool: ...

    def find(self, name: str, shape: tuple[int, ...], either_way: bool = False) -> StoredTensor:
        """With three axes, the first two count its rows together.

        `either_way`: tools differ on whether they quantize it, and their configs do not say.
        """


@dataclass(frozen=True, slots=True)
class FileTensor(StoredTensor):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        dtype, count = FLOAT_TYPES.get(self.dtype, torch.uint8), rows.stop - rows.start
        row_bytes = _columns(self.shape) * dtype.itemsize
        target = _room(buffer, count * row_bytes)
        with self.path.open("rb") as file:
            file.seek(self.offset + rows.start * row_bytes)
            if file.readinto(target.numpy().data) != len(target):
                raise InputError(f"{self.path} became shorter while it was read.")
            with suppress(OSError):  # so that the disk works while these rows are converted
                os.posix_fadvise(
                    file.fileno(), file.tell() + _READ_AHEAD_BYTES, len(target), os.POSIX_FADV_WILLNEED
                )
        return target.view(dtype).view(count, -1)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _TYPES.get(self.dtype, torch.uint8).itemsize

    def mapped(self) -> Tensor:
        dtype = _TYPES.get(self.dtype, torch.uint8)
        if not self.bytes:
            return torch.empty(self.shape, dtype=dtype)
        data = np.memmap(self.path, np.uint8, "c", self.offset, (self.bytes,))
        # Nothing in the format aligns a tensor, and vector loads may need that.
        aligned = data if self.offset % dtype.itemsize == 0 else np.array(data)
        return torch.frombuffer(aligned, dtype=dtype).view(self.shape)


@dataclass(frozen=True)
class TransposedExperts(StoredTensor):
    """Stored as [expert, column, row], as Qwen3-VL's are. The rows of one read belong to one expert."""

    data: FileTensor

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        _, columns, height = self.data.shape
        (expert, first), dtype = divmod(rows.start, height), FLOAT_TYPES[self.data.dtype]
        size = columns * height * dtype.itemsize
        # Mapped, since a row has an element in every stored row. The mapping ends with this call.
        mapped = np.memmap(self.data.path, np.uint8, "c", self.data.offset + expert * size, (size,))
        matrix = torch.frombuffer(mapped, dtype=dtype).view(columns, height)
        return matrix[:, first : first + rows.stop - rows.start].T.clone(
            memory_format=torch.contiguous_format
        )


@dataclass(frozen=True)
class _EncodedTensor(StoredTensor):
    name: str
    data: FileTensor
    encoding: Encoding
    scales: StoredTensor | None

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        values = codec(self.encoding.format).dequantize(self.data.read(rows, buffer), self.encoding.columns)
        return values if (scales := self.column_scales()) is None else values * scales

    def column_scales(self) -> Tensor | None:
        return (
            None if self.scales is None else self.scales.read(slice(0, self.encoding.columns))[:, 0].float()
        )

    def is_held_in(self, format: WeightFormat) -> bool:
        return format == self.encoding.format

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        if self.is_held_in(format):
            return self.data.read(rows, buffer)
        if format.group_size is None:  # it is stacked with one that stayed in floats
            return super().read_as(format, rows, buffer)
        raise InputError(
            f"{self.name} in {self.data.path} is not in the format that config.json names. "
            "Save the model again."
        )


def _columns(shape: tuple[int, ...]) -> int:
    return shape[-1] if len(shape) > 1 else 1


def _room(buffer: Tensor | None, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8) if buffer is None or len(buffer) < size else buffer[:size]


class SafetensorsCheckpoint:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._folder = paths[0].parent
        self._tensors: dict[str, FileTensor] = {}
        self.contents: Contents | None = None  # of a saved low-bit model
        for path in paths:
            try:
                self._index(path)
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
            except SafetensorError as error:
                raise InputError(
                    f"{path} is cut off or damaged ({error}). Download, copy or save it again."
                ) from None

    def _index(self, path: Path) -> None:
        reject_lfs_pointer(path)
        # The library checks the header against the file, but does not tell the offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            data_start = file.tell()
        self.contents = read_contents(header.pop("__metadata__", None) or {}, path) or self.contents
        for name, entry in header.items():
            offset = data_start + entry["data_offsets"][0]
            self._tensors[name] = FileTensor(path, offset, entry["dtype"], tuple(entry["shape"]))

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._tensors

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors)

    def find(self, name: str, shape: tuple[int, ...], either_way: bool = False) -> StoredTensor:
        if self._stored_name(name) not in self._tensors:
            packed = (f"{name.removesuffix('.weight')}.{suffix}" for suffix in PACKED_SUFFIXES)
            if found_name := next((other for other in packed if other in self._tensors), None):
                raise InputError(
                    f"{found_name} in {self._folder} is quantized, but config.json implies floats. "
                    "Its quantization_config is missing or wrong."
                )
            raise InputError(f"The checkpoint in {self._folder} lacks the tensor {name}.")
        tensor = self._tensors[name := self._stored_name(name)]
        encoding = self.contents.encodings.get(name) if self.contents else None
        is_turned = ".experts." in name and shape != tensor.shape == (shape[0], *shape[:0:-1])
        if is_turned and tensor.dtype in FLOAT_TYPES:
            return TransposedExperts(tensor)
        if (found := tensor.shape if encoding is None else (*tensor.shape[:1], encoding.columns)) != shape:
            raise InputError(
                f"{name} in {tensor.path} has the shape {list(found)}, but config.json implies {list(shape)}."
            )
        if encoding is not None:
            if (tensor.dtype, tensor.shape[1:]) != ("U8", (encoding.format.row_bytes(encoding.columns),)):
                raise InputError(
                    f"{name} in {tensor.path} is not {encoding.format.name}, as the file says. Save it again."
                )
            scales = (
                self.find(name + COLUMN_SCALES_SUFFIX, shape[-1:]) if encoding.format.is_rotated else None
            )
            return _EncodedTensor(name, tensor, encoding, scales)
        if tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{name} in {tensor.path} is {tensor.dtype}, "
                f"but config.json implies floats: {', '.join(FLOAT_TYPES)}."
            )
        return tensor

    def _stored_name(self, name: str) -> str:
        return self.contents.aliases.get(name, name) if self.contents else name
