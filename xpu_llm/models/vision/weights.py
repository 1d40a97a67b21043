"""A tower's weights in the table's buffers, and their loading."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import Matrix
from xpu_llm.base.sizes import strips
from xpu_llm.checkpoint.vision.reader import TURNED, Rows, TowerReader
from xpu_llm.layers.weight import Weight
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.vision import VisionSpec
from xpu_llm.spec.vision.weights import ALL_FLOAT32, Group, tower_weights


class Held(NamedTuple):
    """One copy of a group's weights."""

    matrices: dict[str, Matrix]
    vectors: dict[str, Tensor]


def bind_weights(
    groups: Sequence[Group], tensors: Mapping[str, Tensor], traits: BackendTraits
) -> dict[str, list[Held]]:
    """By group."""
    bound = {group.name: [Held({}, {}) for _ in range(group.copies)] for group in groups}
    for group in groups:
        for (index, held), weight in product(enumerate(bound[group.name]), group.weights):
            padded = tensors[group.buffer_name(weight)][index]
            if weight.format is None:
                held.vectors[weight.name] = padded[: weight.rows]
            else:
                shape = weight.format, weight.rows, weight.columns
                held.matrices[weight.name] = Matrix(padded[: traits.matrix_bytes(*shape)], *shape)
    return bound


def check_tower(spec: VisionSpec, config_path: Path, weight_paths: Sequence[Path] | None) -> None:
    """Raises InputError if a tensor is missing or has the wrong shape."""
    reader = TowerReader(spec, config_path, weight_paths)
    if spec.positions:
        reader.position_table()
    for group in tower_weights(spec, ALL_FLOAT32):
        for index in range(group.copies):
            for weight in group.weights:
                reader.find(group.name, index, weight)


def load_weights(
    reader: TowerReader,
    groups: Sequence[Group],
    bound: Mapping[str, Sequence[Held]],
    backend: Backend,
) -> None:
    for group in groups:
        for (index, held), weight in product(enumerate(bound[group.name]), group.weights):
            _load(reader.find(group.name, index, weight), reader.spec, weight, held, backend)


def load_position_table(reader: TowerReader, table: Tensor) -> None:
    """Of each axis it takes as many rows as a tile can reach."""
    spec, read = reader.spec, reader.position_table()
    for axis, own in enumerate(table.chunk(2 if spec.positions == "axes" else 1)):
        first = axis * spec.position_side
        for rows in strips(range(len(own)), spec.width):
            own[rows] = read(slice(first + rows.start, first + rows.stop))


def _load(read: Rows, spec: VisionSpec, weight: Weight, held: Held, backend: Backend) -> None:
    if weight.format is None:
        held.vectors[weight.name].copy_(read(slice(0, weight.rows))[:, 0])
        return
    unit = spec.head_dim if weight.name in TURNED else 1
    for units in strips(range(weight.rows // unit), unit * weight.columns):
        rows = slice(unit * units.start, unit * units.stop)
        encoded = backend.quantize(weight.format, read(rows).contiguous())
        backend.pack(held.matrices[weight.name], rows.start, encoded)
        backend.progress.value += 1
