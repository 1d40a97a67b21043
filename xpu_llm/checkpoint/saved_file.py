"""A saved low-bit model's files: safetensors whose metadata says which tensors are canonical bytes."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB
from xpu_llm.checkpoint import saved_model
from xpu_llm.quant.formats import WeightFormat

_DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
COLUMN_SCALES_SUFFIX = "_column_scales"  # after the name of a matrix in a rotated format
_SYNC_BYTES = 256 * MIB  # one long wait at the end would look like a hang


@dataclass(frozen=True)
class Encoding:
    format: WeightFormat
    columns: int


@dataclass(frozen=True)
class Entry:
    """A tensor to write, whose bytes come in pieces so that only one is in memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterable[Tensor]
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Contents:
    encodings: dict[str, Encoding]
    aliases: dict[str, str]  # of shared tensors, which are stored once


def plain_entry(tensor: Tensor) -> Entry:
    return Entry(tensor.dtype, tuple(tensor.shape), [tensor])


def low_bit_entry(encoding: Encoding, rows: int, pieces: Iterable[Tensor]) -> Entry:
    return Entry(torch.uint8, (rows, encoding.format.row_bytes(encoding.columns)), pieces, encoding)


def read_contents(metadata: Mapping[str, str], path: Path) -> Contents | None:
    """None for a file that is not ours."""
    if metadata.get("quant_method") != saved_model.METHOD:
        return None
    try:
        saved_model.check_version(int(metadata["format_version"]), path)
        described = Fields(json.loads(metadata["low_bit"]), str(path))
        sections = {name: described.section(name) for name in described.values}
        return Contents(
            {
                n: Encoding(saved_model.read_described_format(s), s.count("columns"))
                for n, s in sections.items()
            },
            {name: str(target) for name, target in json.loads(metadata["aliases"]).items()},
        )
    except InputError:
        raise
    except (KeyError, ValueError, AttributeError) as error:
        raise InputError(f"The metadata of {path} is damaged ({error!r}). Save the model again.") from None


def write_weights(path: Path, entries: Mapping[str, Entry], aliases: Mapping[str, str]) -> None:
    """The safetensors library would need every tensor in memory at once, beside the model."""
    low_bit = {
        name: saved_model.describe_format(entry.encoding.format) | {"columns": entry.encoding.columns}
        for name, entry in entries.items()
        if entry.encoding is not None
    }
    header: dict[str, object] = {
        "__metadata__": {
            "format": "pt",
            "quant_method": saved_model.METHOD,
            "format_version": str(
                saved_model.version_for(e.encoding.format for e in entries.values() if e.encoding)
            ),
            "low_bit": json.dumps(low_bit),
            "aliases": json.dumps(aliases),
        }
    }
    # The widest types first, so that every tensor is aligned.
    ordered, end = sorted(entries.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])), 0
    for name, entry in ordered:
        if entry.dtype not in _DTYPE_NAMES:
            raise InputError(f"{name} is {entry.dtype}, which cannot be saved.")
        start, end = end, end + math.prod(entry.shape) * entry.dtype.itemsize
        header[name] = {
            "dtype": _DTYPE_NAMES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        synced = 0
        for piece in (piece for _, entry in ordered for piece in entry.pieces if piece.numel()):
            flat = piece.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            file.write(flat.view(torch.uint8).numpy().data)
            if file.tell() - synced > _SYNC_BYTES:
                os.fsync(file.fileno())
                synced = file.tell()
