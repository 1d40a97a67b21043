"""Reads checkpoint tensors a few rows at a time.

The rows are read into a given buffer, not mapped: a mapped file's pages stay with the process, and
the float model is several times the size of the low-bit one.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xpu_llm.spec.config_file import reject_lfs_pointer
from xpu_llm.spec.errors import InputError

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LENGTH_BYTES = 8


class StoredTensor(Protocol):
    def read(self, first_row: int, rows: int, buffer: Tensor) -> Tensor:
        """[rows, columns] as a view of `buffer`. A vector has one column."""


class Checkpoint(Protocol):
    def find(self, names: Sequence[str], shape: tuple[int, ...]) -> StoredTensor:
        """The tensor under the first of the names that exists."""


@dataclass(frozen=True)
class _FileTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, first_row: int, rows: int, buffer: Tensor) -> Tensor:
        dtype = _DTYPES[self.dtype]
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        target = buffer[: rows * row_bytes]
        with self.path.open("rb") as file:
            file.seek(self.offset + first_row * row_bytes)
            if file.readinto(target.numpy().data) != len(target):
                raise InputError(f"{self.path} became shorter while it was read.")
        return target.view(dtype).view(rows, -1)


class SafetensorsCheckpoint:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._folder = paths[0].parent
        self._tensors: dict[str, _FileTensor] = {}
        for path in paths:
            try:
                self._index(path)
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
            except SafetensorError as error:
                raise InputError(f"{path} is cut off or damaged ({error}). Download it again.") from None

    def _index(self, path: Path) -> None:
        reject_lfs_pointer(path)
        # The library checks the header against the file, but does not tell the offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            data_start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = data_start + entry["data_offsets"][0]
            self._tensors[name] = _FileTensor(path, offset, entry["dtype"], tuple(entry["shape"]))

    def find(self, names: Sequence[str], shape: tuple[int, ...]) -> StoredTensor:
        if (name := next((name for name in names if name in self._tensors), None)) is None:
            raise InputError(f"The checkpoint in {self._folder} lacks the tensor {names[0]}.")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise InputError(
                f"{name} in {tensor.path} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        if tensor.dtype not in _DTYPES:
            raise InputError(f"{name} in {tensor.path} is {tensor.dtype}. Supported: {', '.join(_DTYPES)}.")
        return tensor


@dataclass(frozen=True)
class _RandomTensor:
    columns: int
    generator: torch.Generator

    def read(self, first_row: int, rows: int, buffer: Tensor) -> Tensor:
        values = buffer.view(torch.float32)[: rows * self.columns].view(rows, -1)
        bound = self.columns**-0.5  # keeps activations at an ordinary size
        return values.uniform_(-bound, bound, generator=self.generator)


class RandomCheckpoint:
    """For --load-format dummy: measures a model's speed and memory without downloading it."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def find(self, names: Sequence[str], shape: tuple[int, ...]) -> StoredTensor:
        return _RandomTensor(math.prod(shape[1:]), self._generator)
