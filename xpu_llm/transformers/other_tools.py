"""Loads the safetensors checkpoints that other tools quantized, without those tools."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.quantized.config import METHODS, read_quantization
from xpu_llm.checkpoint.quantized.reader import QuantizedCheckpoint
from xpu_llm.checkpoint.reader import PACKED_SUFFIXES
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.lowbit.empty_init import read_generation_config
from xpu_llm.lowbit.locating import find_file, hub_arguments
from xpu_llm.lowbit.transformers_internals import CheckpointNames
from xpu_llm.transformers.configs import Location, empty_model, read_config, take_dtype
from xpu_llm.transformers.placement import find_tensors, place_tensors
from xpu_llm.transformers.request import Request, method_of
from xpu_llm.transformers.streaming import commonest_scheme, stream_into

# Each quantized module has one of these.
_SIGNS = (*PACKED_SUFFIXES, "weight_scale", "weight_scale_inv", "SCB", "weight.absmax")


def suits_transformers(stored: Fields) -> bool:
    """Whether a checkpoint is in floats, or of a method that only transformers knows."""
    if not stored.values:
        return True
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING  # slow

    return (method := method_of(stored)) not in METHODS and method in AUTO_QUANTIZER_MAPPING


def reject_undeclared(name: Location, unexpected_keys: Iterable[str]) -> None:
    """transformers skips such tensors, and the model would talk nonsense."""
    if key := min((key for key in unexpected_keys if _quantized_module(key)), default=None):
        raise InputError(f"{key} in {name} is quantized, but config.json has no quantization_config.")


def load(
    auto_class: str,
    name: Location,
    model_args: tuple[Any, ...],
    kwargs: dict[str, Any],
    stored: Fields,
    request: Request,
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report."""
    quantization = read_quantization(stored)
    if quantization.unsupported:
        raise InputError(f"{name} cannot be loaded: {'; '.join(dict.fromkeys(quantization.unsupported))}.")
    dtype, hub = take_dtype(kwargs), hub_arguments(kwargs)
    config, rest = read_config(name, kwargs)
    empty, files = empty_model(auto_class, config, rest), _weight_files(name, hub)
    checkpoint, keys = QuantizedCheckpoint(files, quantization), _keys(files)
    quantized = {module for key in keys if (module := _quantized_module(key))}
    names = sorted({*keys, *(f"{module}.weight" for module in quantized)})
    found = find_tensors(empty, checkpoint, CheckpointNames(empty, rest.get("key_mapping")), names, quantized)
    if (scheme := commonest_scheme(found)) is None:
        raise InputError(f"{stored.origin} says {quantization.method}, but none of this model's tensors is.")
    request.check_agrees(name, (quantization.method, *quantization.also_called), stored, scheme)
    unused = _unused(name, keys, {tensor.name for tensor in found}, {t.name for t in found if t.scheme})

    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.float32
    model, report = stream_into(empty, name, place_tensors(empty, found, {}), dtype, model_args, rest)
    if rest.get("generation_config") is None:
        read_generation_config(model, name, hub)
    return model, report | {"unexpected_keys": unused}


def _quantized_module(key: str) -> str | None:
    return next((key.removesuffix(f".{sign}") for sign in _SIGNS if key.endswith(f".{sign}")), None)


def _weight_files(name: Location, hub: dict[str, Any]) -> list[Path]:
    folder = Path(name, hub.get("subfolder", ""))
    if not folder.is_dir():
        if (single := find_file(name, "model.safetensors", hub)) is not None:
            return [single]
        if (index := find_file(name, "model.safetensors.index.json", hub)) is None:
            raise InputError(
                f"{name} has no model.safetensors. Quantized weights are read only from safetensors."
            )
        shard_shapes, folder = Fields.read(index).section("weight_map"), index.parent
        for shard in sorted({shard_shapes.text(tensor) for tensor in shard_shapes.values}):
            find_file(name, shard, hub)
    return ModelSource(str(folder)).weight_files()


def _keys(files: list[Path]) -> set[str]:
    keys: set[str] = set()
    for path in files:
        with safe_open(path, framework="numpy") as file:
            keys.update(file.keys())
    return keys


def _unused(name: Location, keys: set[str], read: set[str], quantized: set[str]) -> set[str]:
    """The tensors that have no place in the model."""

    def weight_beside(key: str) -> str:
        return (key.rpartition(".weight.")[0] or key.rpartition(".")[0]) + ".weight"

    unused = {key for key in keys - read if key.endswith(".bias") or weight_beside(key) not in quantized}
    for key in sorted(unused):
        module = key.removesuffix(".scales")
        if module != key and f"{module}.qweight" not in keys:
            raise InputError(
                f"{key} in {name} scales an activation, as AWQ does in some families. That is not supported."
            )
    return unused
