"""Decides for each tensor of a checkpoint whether a low-bit layer holds it, or transformers gets floats."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.reader import Checkpoint, StoredTensor
from xpu_llm.lowbit.convert import is_conv1d, is_embedding, is_linear
from xpu_llm.lowbit.transformers_internals import CheckpointNames, Place
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.schemes import Scheme


@dataclass(frozen=True)
class Found:
    name: str  # in the checkpoint
    place: Place
    shape: tuple[int, ...]  # as `stored` gives it. A quantized Conv1D has a row for each output
    stored: StoredTensor

    @property
    def scheme(self) -> Scheme | None:
        """None for floats."""
        scheme: Scheme | None = getattr(self.stored, "scheme", None)
        return scheme

    @property
    def module(self) -> str:
        return self.place.key.rpartition(".")[0]


@dataclass(frozen=True)
class Placement:
    found: Found
    format: WeightFormat | None  # of the matrix that `layers` share
    layers: tuple[str, ...]
    needs_floats: bool  # some module that reads it cannot be low-bit

    def held_bytes(self, dtype: torch.dtype) -> int:
        shape = self.found.shape
        matrix = CPU.matrix_bytes(self.format, *shape) if self.format else 0
        return matrix + self.needs_floats * math.prod(shape) * dtype.itemsize

    def conversion(self, dtype: torch.dtype) -> str | None:
        if (scheme := self.found.scheme) is None:
            return None
        if self.needs_floats:
            kind = "experts" if ".experts." in self.found.name else self.found.module.rpartition(".")[2]
            return f"{scheme.name} {kind} as {str(dtype).removeprefix('torch.')}"
        return scheme.conversion() if scheme.is_converted else None


def find_tensors(
    model: Any,
    checkpoint: Checkpoint,
    places: CheckpointNames,
    names: Iterable[str],
    with_scales: Collection[str] = (),
) -> list[Found]:
    """Those of `names` that the model has a place for. Modules `with_scales` are quantized ones."""
    found, decoder = [], set(model.get_decoder().modules())
    for name in names:
        if (place := places.place(name)) is None:
            continue
        module, stem = model.get_submodule(place.key.rpartition(".")[0]), name.removesuffix(".weight")
        shape = place.shape[::-1] if is_conv1d(module) and stem in with_scales else place.shape
        # Configs do not say that routers, vision towers and heads of other names were left in floats.
        is_projection = stem.endswith("_proj") or ".experts." in stem
        is_described = is_projection and module in decoder and not is_conv1d(module)
        found.append(Found(name, place, shape, checkpoint.find(name, shape, either_way=not is_described)))
    _check_stacks(model, found)
    return found


def _check_stacks(model: nn.Module, found: list[Found]) -> None:
    sizes: Counter[str] = Counter()
    for tensor in (tensor for tensor in found if tensor.place.is_rearranged):
        sizes[tensor.place.key] += math.prod(tensor.shape)
    state = model.state_dict()
    if short := next((key for key, size in sizes.items() if size < state[key].numel()), None):
        raise InputError(f"The checkpoint lacks some of the tensors that make up {short}.")


def place_tensors(
    model: nn.Module, found: list[Found], formats: Mapping[str, WeightFormat]
) -> list[Placement]:
    """`formats` are for modules that the checkpoint has in floats, and that are to be quantized."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    stored_keys = {tensor.place.key for tensor in found}
    readers: dict[nn.Parameter | None, list[str]] = defaultdict(list)
    for key, parameter in parameters.items():
        if key not in stored_keys:  # of two tied tensors a writer keeps one
            readers[parameter].append(key.rpartition(".")[0])

    def placement(tensor: Found) -> Placement:
        scheme = tensor.scheme
        if tensor.place.is_rearranged or len(tensor.shape) != 2 or not tensor.place.key.endswith(".weight"):
            return Placement(tensor, None, (), needs_floats=True)
        modules = [tensor.module, *readers[parameters.get(tensor.place.key)]]
        if scheme is None:
            layers = [name for name in modules if name in formats]
        else:
            layers = [name for name in modules if _can_hold(model.get_submodule(name), scheme)]
        format = None if not layers else scheme.format if scheme else formats[layers[0]]
        return Placement(tensor, format, tuple(layers), needs_floats=layers != modules)

    return [placement(tensor) for tensor in found]


def _can_hold(module: nn.Module, scheme: Scheme) -> bool:
    return is_linear(module) or (is_embedding(module) and not scheme.is_permuted)
