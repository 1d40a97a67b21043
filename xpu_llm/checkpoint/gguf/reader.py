"""A GGUF file under transformers' names and conventions, with what llama.cpp's converter did undone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import ceil_div
from xpu_llm.checkpoint.gguf.config import read_gguf_layout
from xpu_llm.checkpoint.gguf.layout import Place, Swap
from xpu_llm.checkpoint.gguf.mtp import read_gguf_mtp
from xpu_llm.checkpoint.names import Source, sources
from xpu_llm.checkpoint.reader import StoredTensor
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.gguf.blocks import block_values, blocks_as, has_finite_scales
from xpu_llm.quant.gguf.types import TensorType
from xpu_llm.quant.schemes import Scheme
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.modules import Prefix

_Indices = NDArray[np.int64]
_Restore = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class _Piece:
    """A part of a weight: where transformers has it, and where the file does."""

    source: Source
    place: Place
    rows: int
    expert: int

    def locate(self, rows: _Indices) -> tuple[NDArray[np.bool_], _Indices]:
        """Which of transformers' rows are this part's, and their rows in the file's tensor."""
        source, place, length = self.source, self.place, self.rows // self.source.runs
        run, within = np.divmod(rows - source.first, source.stride or length)
        is_own = (run >= 0) & (within < length)
        run, within = np.divmod(_swapped((run * length + within)[is_own], place.row_swap), place.length)
        return is_own, self.expert * place.expert_rows + place.first + run * place.stride + within


def _swapped(indices: _Indices, swap: Swap | None) -> _Indices:
    if swap is None:
        return indices
    within = (indices - swap.first) // swap.unit % (swap.outer * swap.inner)
    outer, inner = np.divmod(within, swap.inner)
    return np.where(
        indices < swap.first, indices, indices + (inner * swap.outer + outer - within) * swap.unit
    )


@dataclass(frozen=True, slots=True)
class _Gathered(StoredTensor):
    pieces: tuple[_Piece, ...]
    restore: _Restore | None  # of a vector's values

    @property
    def scheme(self) -> Scheme | None:
        """With the format that holds it. None: floats."""
        schemes = {piece.place.scheme for piece in self.pieces}
        if len(schemes) == 1:
            return schemes.pop()
        wider = [scheme.widened() for scheme in schemes if scheme]
        return None if None in schemes else max(wider, key=lambda scheme: (scheme.format.bits, scheme.name))

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        values = self._gather(rows, lambda type, blocks: block_values(type, blocks).float())
        if self.restore is not None and not (values := self.restore(values)).lt(torch.inf).all():
            raise self._damaged(self.pieces[0].place, "values that no model has")
        return values

    def read_as(self, format: WeightFormat, rows: slice, buffer: Tensor | None = None) -> Tensor:
        scheme = self.scheme
        keeps_groups = scheme and scheme.format == format and not scheme.is_permuted
        if self.restore or (self.pieces[0].place.column_swap and not keeps_groups):
            return StoredTensor.read_as(self, format, rows)  # the format's groups may span two heads
        return self._gather(rows, partial(blocks_as, format))

    def reordered(self, columns: int) -> tuple[Tensor, StoredTensor]:
        (piece,), order = self.pieces, torch.arange(columns, dtype=torch.int32)
        swap = piece.place.column_swap
        assert swap is not None
        as_stored = replace(piece, place=replace(piece.place, column_swap=None))
        return order.view(swap.outer, swap.inner, -1).transpose(0, 1).flatten(), replace(
            self, pieces=(as_stored,)
        )

    def _gather(self, rows: slice, convert: Callable[[TensorType, Tensor], Tensor]) -> Tensor:
        wanted, found, positions = np.arange(rows.start, rows.stop), [], []
        for piece in self.pieces:
            is_own, stored_rows = piece.locate(wanted)
            if not len(stored_rows):
                continue
            result = convert(piece.place.tensor.type, self._read_rows(piece.place, stored_rows))
            if (swap := piece.place.column_swap) is not None:
                result = result.unflatten(1, (swap.inner, swap.outer, -1)).transpose(1, 2).flatten(1)
            found.append(result)
            positions.append(wanted[is_own])
        return found[0] if len(found) == 1 else torch.cat(found)[np.concatenate(positions).argsort()]

    def _read_rows(self, place: Place, rows: _Indices) -> Tensor:
        tensor, ascending = place.tensor, np.sort(rows)
        row_bytes = tensor.type.row_bytes(place.weight.columns)
        blocks, done = torch.empty(len(rows), row_bytes, dtype=torch.uint8), 0
        with tensor.path.open("rb") as file:
            for run in np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1):
                file.seek(tensor.offset + int(run[0]) * row_bytes)
                if file.readinto(blocks[done : done + len(run)].numpy().data) != len(run) * row_bytes:
                    raise InputError(f"{tensor.path} became shorter while it was read.")
                done += len(run)
        if not has_finite_scales(tensor.type, blocks):
            raise self._damaged(place, "scales that are NaN or infinite")
        return blocks if np.array_equal(rows, ascending) else blocks[np.searchsorted(ascending, rows)]

    def _damaged(self, place: Place, finding: str) -> InputError:
        return InputError(f"{place.tensor.name} in {place.tensor.path} has {finding}. The file is damaged.")


@dataclass(frozen=True, slots=True)
class _LatentUp(StoredTensor):
    """transformers' kv_b_proj. A file has its keys' and its values' rows apart, and the keys' as columns."""

    keys: _Gathered
    values: _Gathered

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        keys, values = (part.pieces[0].place.weight for part in (self.keys, self.values))
        height = keys.columns + values.rows
        heads = range(rows.start // height, ceil_div(rows.stop, height))
        found = [
            part.read(slice(heads.start * weight.rows, heads.stop * weight.rows)).view(
                len(heads), weight.rows, -1
            )
            for part, weight in ((self.keys, keys), (self.values, values))
        ]
        return torch.cat([found[0].mT, found[1]], dim=1).flatten(0, 1)[rows.start % height :][
            : rows.stop - rows.start
        ]


def _whole(place: Place) -> _Gathered:
    rows = place.weight.rows * (place.weight.heads or 1)
    return _Gathered((_Piece(Source("", ()), replace(place, length=rows), rows, 0),), None)


def _less_one(values: Tensor) -> Tensor:
    return values - 1


def _logarithm_of_negated(values: Tensor) -> Tensor:
    return values.neg().log()


def _restorer(family: str, part: str) -> _Restore | None:
    if part == "log_rate":
        return _logarithm_of_negated
    is_from_zero = (
        FAMILIES[family].norms_from_zero
        and part.endswith("_norm")
        and part not in FAMILIES[family].plain_norms
    )
    return _less_one if is_from_zero else None


class GgufCheckpoint:
    """Experts have a tensor each, as in the published checkpoints."""

    def __init__(self, path: Path, mtp_of: ModelSpec | None = None) -> None:
        """With `mtp_of`, it has only the MTP head of that model."""
        self._path = path
        self._tensors: dict[str, tuple[tuple[int, ...], StoredTensor]] = {}
        model, places = (mtp_of, read_gguf_mtp(path, mtp_of)[1]) if mtp_of else read_gguf_layout(path)
        pieces: dict[str, tuple[_Piece, ...]] = {}
        for (layer, part), place in places.items():
            weight, restore = replace(place.weight, layer=layer), _restorer(model.family, part)
            if part in ("key_up", "value_up"):
                source = next(sources(model, replace(weight, heads=1), part, 0, Prefix()))
                both = (_whole(places[layer, name]) for name in ("key_up", "value_up"))
                self._tensors[source.name] = source.shape, _LatentUp(*both) if weight.heads else _whole(place)
                continue
            for expert in range(weight.experts or 1):
                source = next(sources(model, weight, part, expert, Prefix()))
                piece = _Piece(source, place, weight.parts[part], expert)
                pieces[source.name] = (*pieces.get(source.name, ()), piece)
                self._tensors[source.name] = source.shape, _Gathered(pieces[source.name], restore)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors)

    def find(self, name: str, shape: tuple[int, ...], either_way: bool = False) -> StoredTensor:
        if name not in self._tensors:
            raise InputError(f"{self._path} has no tensor for {name}.")
        found, tensor = self._tensors[name]
        if found != shape:
            raise InputError(f"{name} in {self._path} has the shape {list(found)}, not {list(shape)}.")
        return tensor
