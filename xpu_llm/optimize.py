"""Low-bit layers for any torch model, under the names of `ipex_llm.optimize`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.file_names import WEIGHTS_FILE
from xpu_llm.checkpoint.saved_model import check_folder
from xpu_llm.checkpoint.stamps import stamps_of, unchanged
from xpu_llm.lowbit import saving
from xpu_llm.lowbit.arguments import read_dtype, take_unsupported
from xpu_llm.lowbit.convert import (
    Recipe,
    cast_weights,
    choose_targets,
    convert,
    correct_tying,
    warn_of_surprises,
)
from xpu_llm.lowbit.empty_init import parameters_on_meta, pretrained_without_weights
from xpu_llm.lowbit.layers import LowBitLayer
from xpu_llm.lowbit.methods import equip

__all__ = ["load_low_bit", "low_memory_init", "optimize_model"]


def optimize_model(
    model: nn.Module,
    low_bit: str | None = "sym_int4",
    optimize_llm: bool = True,
    modules_to_not_convert: Iterable[str] | None = None,
    cpu_embedding: bool = False,
    *,
    mixed_precision: bool | None = None,
    group_size: int | None = None,
    torch_dtype: torch.dtype | str | None = None,
    **kwargs: Any,
) -> Any:
    """Replaces the model's linear layers by low-bit ones, and returns it with a `save_low_bit` method.

    A module is left alone if its name contains an entry of `modules_to_not_convert`. An output head
    keeps 8 bits unless `mixed_precision` is False. `optimize_llm` lets `generate` run whole layers natively.
    """
    take_unsupported(kwargs)
    cpu_embedding = kwargs.pop("cpu_embedding", cpu_embedding)
    if kwargs:
        raise TypeError(f"optimize_model does not take {', '.join(kwargs)}.")
    _check_module(model)
    dtype = read_dtype(torch_dtype)
    if low_bit is not None:
        recipe = Recipe.read(low_bit, group_size, modules_to_not_convert, mixed_precision)
        if any(isinstance(module, LowBitLayer) for module in model.modules()):
            raise InputError("This model has low-bit layers already. Convert its float original.")
        correct_tying(model)
        targets = choose_targets(model, recipe)
        if empty := next((target.name for target in targets if target.values.is_meta), None):
            raise InputError(
                f"{empty} has no values: it is on the meta device. Fill such a model with load_low_bit."
            )
        warn_of_surprises(model, recipe, targets)
        model = convert(model, targets, partial(_own_tokenizer, model))
    if dtype is not None:
        cast_weights(model, dtype)
    return equip(model, cpu_embedding, optimize_llm)


def load_low_bit(model: nn.Module, model_path: str | os.PathLike[str]) -> Any:
    """Fills a model, which may have been built under `low_memory_init`, from what `save_low_bit` wrote."""
    _check_module(model)
    check_folder(folder := Path(model_path).expanduser())
    if not (folder / WEIGHTS_FILE).is_file():
        raise InputError(f"{folder} has no {WEIGHTS_FILE}. Give a folder that save_low_bit wrote.")
    with unchanged(stamps_of([folder / WEIGHTS_FILE])):
        model = saving.load(model, folder / WEIGHTS_FILE)
    return equip(model, cpu_embedding=False, native_layers=True)


@contextmanager
def low_memory_init() -> Iterator[None]:
    """Models that are built inside, also by from_pretrained, get no weights until `load_low_bit`."""
    with parameters_on_meta(), pretrained_without_weights():
        yield


def _own_tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer  # a plain torch model need not wait for this import

    return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
