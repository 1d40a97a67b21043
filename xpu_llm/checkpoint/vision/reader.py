"""A tower's weights in the engine's order of rows and columns, from safetensors or from an mmproj file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import strips
from xpu_llm.checkpoint.gguf.file import GgufFile, GgufTensor, is_gguf
from xpu_llm.checkpoint.model_config import quantization_config, read_config
from xpu_llm.checkpoint.quantized.config import read_quantization
from xpu_llm.checkpoint.quantized.reader import QuantizedCheckpoint
from xpu_llm.checkpoint.random_reader import RandomCheckpoint
from xpu_llm.checkpoint.reader import Checkpoint, FileTensor, SafetensorsCheckpoint, StoredTensor
from xpu_llm.checkpoint.saved_model import is_ours
from xpu_llm.checkpoint.vision.mmproj import has_swapped_names, open_mmproj
from xpu_llm.checkpoint.vision.names import IN_MMPROJ, IN_SAFETENSORS
from xpu_llm.layers.weight import Weight
from xpu_llm.quant.gguf.blocks import block_values, has_finite_scales
from xpu_llm.spec.vision import CHANNELS, VisionSpec

Rows = Callable[[slice], Tensor]  # gives them in float32, until the next call; a vector has one column
_QKV = ("query", "key", "value")
TURNED = ("query", "key", "query_norm", "key_norm")  # the weights that are read in whole heads


@dataclass(frozen=True, slots=True)
class _Blocks(StoredTensor):
    tensor: GgufTensor

    def read(self, rows: slice, buffer: Tensor | None = None) -> Tensor:
        tensor = self.tensor
        row_bytes = tensor.type.row_bytes(tensor.shape[-1] if len(tensor.shape) > 1 else 1)
        blocks = FileTensor(tensor.path, tensor.offset, "U8", (rows.stop, row_bytes)).read(rows, buffer)
        if not has_finite_scales(tensor.type, blocks):
            raise InputError(
                f"{tensor.name} in {tensor.path} has scales that are NaN or infinite. It is damaged."
            )
        return block_values(tensor.type, blocks)


class _MmprojCheckpoint:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if has_swapped_names(file) else {}

    def __contains__(self, name: str) -> bool:
        return name in self._file

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._file.tensors)

    def find(self, name: str, shape: tuple[int, ...], either_way: bool = False) -> StoredTensor:
        tensor = self._file.tensor(".".join(self._swapped.get(word, word) for word in name.split(".")))
        if tensor.shape != (shape or (1,)) or (len(shape) < 2 and tensor.type.scheme):
            raise InputError(
                f"{tensor.name} in {tensor.path} is {tensor.type.name} {list(tensor.shape)}, "
                f"but its settings imply {list(shape)}."
            )
        return _Blocks(tensor)


def _open(config_path: Path, weight_paths: Sequence[Path] | None) -> Checkpoint:
    if weight_paths is None:
        return RandomCheckpoint()
    if is_gguf(config_path):
        return _MmprojCheckpoint(open_mmproj(config_path))
    described = quantization_config(read_config(config_path, None))
    if not described.values or is_ours(described):
        return SafetensorsCheckpoint(weight_paths)
    return QuantizedCheckpoint(weight_paths, read_quantization(described))


class TowerReader:
    """Finding a weight checks its tensors' names and shapes, and reads nothing."""

    def __init__(
        self,
        spec: VisionSpec,
        config_path: Path,
        weight_paths: Sequence[Path] | None,
        staging: Tensor | None = None,
    ) -> None:
        self.spec, self._staging = spec, staging
        self._checkpoint = _open(config_path, weight_paths)
        self._is_mmproj = isinstance(self._checkpoint, _MmprojCheckpoint)
        self._naming = (IN_MMPROJ if self._is_mmproj else IN_SAFETENSORS)[spec.family]

    def position_table(self) -> Rows:
        """Of two axes, all the columns' rows come first."""
        spec, module = self.spec, self._naming.modules["input.positions"]
        rows = (2, spec.position_side) if spec.positions == "axes" else (spec.position_side**2,)
        stored = self._find(f"{module}.weight", (*rows, spec.width))
        return lambda rows: stored.read(rows, self._staging).float()

    def find(self, group: str, index: int, weight: Weight) -> Rows:
        if (constant := weight.constant) is not None:
            return lambda rows: torch.full((rows.stop - rows.start, 1), constant, dtype=torch.float32)
        if group == "deepstack" and self._is_mmproj:  # which numbers them by their blocks
            index = self.spec.deepstack_blocks[index]
        name, end = weight.name, "weight"
        if name.endswith("_bounds"):
            name, end, _ = name.rsplit("_", 2)
        elif name.endswith("_bias"):
            name, end = name.rsplit("_", 1)
        module = self._naming.modules[f"{group}.{name}"].format(index)
        if end in ("input", "output"):
            return self._bounds(f"{module}.{end}")
        if name == "standardize":
            return self._standardization(module, is_bias=end == "bias")
        if weight.name == "patch":
            return self._patch(f"{module}.weight")
        if weight.name == "last" and self._naming.turns_last:
            return self._turned(f"{module}.weight", weight)
        return self._usual(f"{module}.{end}", name, weight)

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        names = [*self._naming.spellings(name), *self._naming.spellings(name.removesuffix(".weight"))]
        found = next((own for own in names if own in self._checkpoint), name)
        return self._checkpoint.find(found, shape, either_way=True)

    def _rows(self, name: str, shape: tuple[int, ...], first: int = 0) -> Rows:
        """By the tensor's first axis, with the others flattened."""
        stored, each = self._find(name, shape), math.prod(shape[1:-1])

        def read(rows: slice) -> Tensor:
            own = slice((first + rows.start) * each, (first + rows.stop) * each)
            return stored.read(own, self._staging).float().reshape(rows.stop - rows.start, -1)

        return read

    def _usual(self, tensor: str, name: str, weight: Weight) -> Rows:
        naming, columns = self._naming, () if weight.format is None else (weight.columns,)
        if name in _QKV and naming.modules["blocks.query"] == naming.modules["blocks.key"]:
            return self._rows(tensor, (len(_QKV) * weight.rows, *columns), _QKV.index(name) * weight.rows)
        read = self._rows(tensor, (weight.rows, *columns))
        if name in TURNED and naming.pairs:
            pairs = (2, 2, -1) if naming.pairs == "quarters" else (-1, 2)
            order = torch.arange(self.spec.head_dim).view(pairs).transpose(0, 1).flatten()
            return lambda rows: read(rows).unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
        if name == "narrow":  # its columns are by channel, and then by patch
            return lambda rows: read(rows).unflatten(1, (self.spec.width, -1)).mT.flatten(1)
        if name == "token_norm" and naming.norms_from_zero:
            return lambda rows: read(rows) + 1
        return read

    def _patch(self, name: str) -> Rows:
        """Its columns become those of an image's bytes: by row, by column and by channel."""
        spec, kind = self.spec, self._naming.patch
        if kind == "pixels":
            return self._rows(name, (spec.width, spec.patch_columns))
        shape = spec.width, CHANNELS, *[spec.frames] * (kind == "frames"), spec.patch_size, spec.patch_size
        reads = [self._rows(own, shape) for own in (name, f"{name}.1")[: 1 + (kind == "split")]]

        def read(rows: slice) -> Tensor:
            frames = (own(rows).unflatten(1, (CHANNELS, -1, spec.patch_size**2)).sum(2) for own in reads)
            return sum(frames, torch.zeros(())).mT.flatten(1)

        return read

    def _turned(self, name: str, weight: Weight) -> Rows:
        read, columns = self._rows(name, (weight.columns, weight.rows)), range(weight.columns)
        return lambda rows: torch.cat([read(own)[:, rows].clone() for own in strips(columns, weight.rows)]).T

    def _bounds(self, name: str) -> Rows:
        least, most = (self._find(f"{name}_{end}", ()) for end in ("min", "max"))
        # Sorted, for random ones.
        return lambda rows: torch.cat([own.read(slice(0, 1)).float() for own in (least, most)]).sort(0).values

    def _standardization(self, name: str, is_bias: bool) -> Rows:
        """(x * root - shift) * factor, divided by that root of the width, since a norm follows."""
        width = self.spec.width
        shift, factor = (self._find(f"{name}_{end}", (width,)) for end in ("bias", "scale"))
        if is_bias:
            return lambda rows: shift.read(rows).float() * factor.read(rows).float() / -(width**0.5)
        columns = torch.arange(width)
        return lambda rows: factor.read(rows).float() * (columns[rows, None] == columns)
