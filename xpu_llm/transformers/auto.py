"""from_pretrained and load_low_bit for one of transformers' Auto classes."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
import transformers
from torch import nn

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint import saved_model
from xpu_llm.checkpoint.file_names import WEIGHTS_FILE
from xpu_llm.checkpoint.reader import SafetensorsCheckpoint
from xpu_llm.checkpoint.source import ModelSource, cannot_be_hub_id, readable_by_transformers
from xpu_llm.lowbit import fitting, saving
from xpu_llm.lowbit.arguments import read_device, take_unsupported
from xpu_llm.lowbit.convert import (
    Recipe,
    Target,
    cast_weights,
    choose_targets,
    convert,
    correct_tying,
    head_of,
    is_linear,
    remaining_parameters,
    warn_of_surprises,
)
from xpu_llm.lowbit.empty_init import read_generation_config
from xpu_llm.lowbit.layers import LowBitLayer
from xpu_llm.lowbit.locating import find_file, hub_arguments, located
from xpu_llm.lowbit.mapped_files import MappedFiles
from xpu_llm.lowbit.methods import equip
from xpu_llm.quant.format_names import format_named
from xpu_llm.quant.formats import FLOAT_DTYPES
from xpu_llm.transformers import gguf_models, other_tools
from xpu_llm.transformers.configs import (
    CODE_ARGUMENTS,
    Location,
    empty_model,
    read_config,
    stored_quantization,
    take_dtype,
)
from xpu_llm.transformers.request import Request, take_request
from xpu_llm.transformers.self_draft import add_draft

_Loader = TypeVar("_Loader", bound=Callable[..., Any])
_LOADING_HINTS = ("low_cpu_mem_usage", "use_safetensors", "weights_only")  # a saved model honours them all


def _with_readable_location(load: _Loader) -> _Loader:
    @functools.wraps(load)
    def load_readable(cls: type, pretrained_model_name_or_path: Location, *args: Any, **kwargs: Any) -> Any:
        name = os.fspath(pretrained_model_name_or_path)
        if cannot_be_hub_id(name) and not Path(name).expanduser().exists():
            raise FileNotFoundError(f"{name} does not exist.")  # transformers calls it a malformed hub id
        with located(name, kwargs) as folder, readable_by_transformers(name) as location:
            result = load(cls, location, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        model.files_folder = folder  # save_low_bit takes the tokenizer from it
        model.name_or_path = model.config.name_or_path = name
        return result

    return cast(_Loader, load_readable)


class AutoLowBit:
    _theirs: ClassVar[str]

    @classmethod
    @_with_readable_location
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Location,
        *model_args: Any,
        load_in_4bit: bool = False,
        load_in_low_bit: str | None = None,
        modules_to_not_convert: Iterable[str] | None = None,
        mixed_precision: bool | None = None,
        cpu_embedding: bool = False,
        optimize_model: bool = True,
        group_size: int | None = None,
        speculative: bool = False,
        **kwargs: Any,
    ) -> Any:
        """transformers' model, with linear layers in `load_in_low_bit`, or in sym_int4 for `load_in_4bit`.

        A module is left alone if its name contains an entry of `modules_to_not_convert`. The output head
        keeps 8 bits unless `mixed_precision` is False. `cpu_embedding` keeps the embedding off the GPU.
        A checkpoint that is quantized already keeps its values, and needs none of these.
        `optimize_model` lets `generate` run whole layers natively. `speculative` adds a 4-bit copy of a
        float model, to draft its tokens. Other arguments go to transformers.
        """
        name, request = pretrained_model_name_or_path, take_request(kwargs, load_in_4bit, load_in_low_bit)
        take_unsupported(kwargs)
        cpu_embedding = kwargs.pop("cpu_embedding", cpu_embedding)
        choices = {
            "modules_to_not_convert": modules_to_not_convert,
            "mixed_precision": mixed_precision,
            "group_size": group_size,
        }
        for_draft: dict[str, Any] = kwargs | {"load_in_4bit": True, "output_loading_info": False}
        gguf = gguf_models.take_file(name, kwargs)
        stored = stored_quantization(name, kwargs) if gguf is None else Fields({}, str(gguf))
        if saved_model.is_ours(stored):
            _warn_of_idle(choices | {"speculative": speculative}, "on a saved model")
            _check_format(name, stored, request.low_bit(name))
            return cls.load_low_bit(
                name, *model_args, cpu_embedding=cpu_embedding, optimize_model=optimize_model, **kwargs
            )
        wants_report = kwargs.pop("output_loading_info", False)
        if request.dtype is not None:
            kwargs["dtype"] = take_dtype(kwargs) or request.dtype
        is_quantized = bool(stored.values) if gguf is None else gguf_models.is_quantized(gguf)
        if (recipe := None if is_quantized else _recipe(name, request, choices)) is None:
            reason = (
                "on a quantized checkpoint" if is_quantized else "without load_in_4bit or load_in_low_bit"
            )
            _warn_of_idle(choices, reason)
        if gguf is None and request.is_empty and other_tools.suits_transformers(stored):
            model, report = cls._load_floats(name, model_args, kwargs, is_checked=not is_quantized)
            model = equip(model, cpu_embedding, native_layers=False)
        else:
            device = read_device(kwargs.pop("device_map", None))
            if gguf is not None:
                model, report = gguf_models.load(cls._theirs, gguf, model_args, kwargs, request, recipe)
            elif recipe is None:
                model, report = other_tools.load(cls._theirs, name, model_args, kwargs, stored, request)
            else:
                model, report = cls._load_and_convert(name, model_args, kwargs, recipe)
            model = equip(model, cpu_embedding, optimize_model).to(device)
        if not is_quantized:
            other_tools.reject_undeclared(name, report["unexpected_keys"])
            _reject_missing_matrices(name, model, report["missing_keys"])
        if speculative:
            add_draft(model, recipe, lambda: cls.from_pretrained(name, *model_args, **for_draft))
        return (model, report) if wants_report else model

    @classmethod
    @_with_readable_location
    def load_low_bit(
        cls,
        pretrained_model_name_or_path: Location,
        *model_args: Any,
        cpu_embedding: bool = False,
        optimize_model: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Opens what `model.save_low_bit` or `serve --low-bit-save-path` wrote."""
        name = pretrained_model_name_or_path
        take_unsupported(kwargs)
        cpu_embedding = kwargs.pop("cpu_embedding", cpu_embedding)
        if not saved_model.is_ours(stored := stored_quantization(name, kwargs)):
            raise InputError(
                f"{name} holds an ordinary checkpoint, not one from save_low_bit. "
                "Load it with from_pretrained(..., load_in_low_bit=...)."
            )
        in_4bit = kwargs.pop("load_in_4bit", False)
        _check_format(name, stored, kwargs.pop("load_in_low_bit", None) or ("sym_int4" if in_4bit else None))
        fixed = ("modules_to_not_convert", "mixed_precision", "group_size")
        _warn_of_idle({key: kwargs.pop(key, None) for key in fixed}, "on a saved model")
        dtype = take_dtype(kwargs)
        device = read_device(kwargs.pop("device_map", None))
        hub = hub_arguments(kwargs)
        config, rest = read_config(name, kwargs)
        if unknown := [*map(repr, model_args), *rest.keys() - {*hub, *CODE_ARGUMENTS, *_LOADING_HINTS}]:
            raise TypeError(f"load_low_bit does not take {', '.join(sorted(unknown))}.")
        vars(config).pop("quantization_config", None)
        path = find_file(name, WEIGHTS_FILE, hub)
        if path is None:
            raise InputError(f"{name} has no {WEIGHTS_FILE}. Copy or save the model again.")
        model = saving.load(empty_model(cls._theirs, config, rest), path).eval()
        read_generation_config(model, name, hub)
        if dtype is not None:
            cast_weights(model, dtype)
        return equip(model, cpu_embedding, optimize_model).to(device)

    @classmethod
    def from_gguf(
        cls,
        fpath: Location,
        optimize_model: bool = True,
        cpu_embedding: bool = False,
        low_bit: str | None = "sym_int4",
    ) -> tuple[Any, Any]:
        """A GGUF file's model and tokenizer. A quantized file keeps its values; floats become `low_bit`."""
        if (path := ModelSource(os.fspath(fpath)).gguf_file()) is None:
            raise InputError(f"{fpath} is not a GGUF file.")
        if low_bit == "sym_int4" and gguf_models.is_quantized(path):
            low_bit = None  # the default says nothing about the file
        tokenizer = gguf_models.load_tokenizer(path)
        model = cls.from_pretrained(
            path, load_in_low_bit=low_bit, optimize_model=optimize_model, cpu_embedding=cpu_embedding
        )
        return model, tokenizer

    @classmethod
    def _load_floats(
        cls, name: Location, model_args: tuple[Any, ...], kwargs: dict[str, Any], is_checked: bool
    ) -> Any:
        if is_checked and not {"device_map", "gguf_file"} & kwargs.keys():
            dtype = take_dtype(settings := dict(kwargs))
            config, rest = read_config(name, settings)
            fitting.check_conversion(
                empty_model(cls._theirs, config, rest),
                str(name),
                None,
                dtype or config.dtype or torch.float32,
            )
        return getattr(transformers, cls._theirs).from_pretrained(
            name, *model_args, output_loading_info=True, **kwargs
        )

    @classmethod
    def _load_and_convert(
        cls, name: Location, model_args: tuple[Any, ...], kwargs: dict[str, Any], recipe: Recipe
    ) -> Any:
        dtype = take_dtype(kwargs)
        if dtype is None and recipe.format.name in FLOAT_DTYPES:
            dtype = getattr(torch, recipe.format.name)
        config, rest = read_config(name, kwargs)
        dtype = dtype or config.dtype
        fitting.check_conversion(
            empty_model(cls._theirs, config, rest), str(name), recipe, dtype or torch.float32
        )
        if files := sorted(Path(name, kwargs.get("subfolder", "")).glob("model*.safetensors")):
            SafetensorsCheckpoint(files)  # names a damaged file, which transformers does not
        # In the files' own type, transformers maps the weights and reads none of them.
        config.dtype = None
        model, report = getattr(transformers, cls._theirs).from_pretrained(
            name, *model_args, config=config, dtype="auto", output_loading_info=True, **rest
        )
        correct_tying(model)
        files_dtype, targets = model.dtype, choose_targets(model, recipe)
        warn_of_surprises(model, recipe, targets)
        _copy_remaining(model, targets)
        where = hub_arguments(kwargs) | {"trust_remote_code": bool(kwargs.get("trust_remote_code"))}
        tokenizer = functools.partial(transformers.AutoTokenizer.from_pretrained, name, **where)
        model = convert(model, targets, tokenizer, MappedFiles().release)
        if dtype not in (None, files_dtype):
            cast_weights(model, dtype)
        return model, report


def _recipe(name: Location, request: Request, choices: dict[str, Any]) -> Recipe | None:
    if (low_bit := request.low_bit(name)) is None:
        return None
    return replace(Recipe.read(low_bit, **choices), skipped=request.skipped, spares_head=request.spares_head)


def _copy_remaining(model: nn.Module, targets: list[Target]) -> None:
    """Out of the checkpoint's mapping, so that the model outlives the file."""
    tensors = {module.get_parameter(key) for _, module, key in remaining_parameters(model, targets)}
    mapped = MappedFiles()
    for tensor in (*tensors, *model.buffers()):
        original = tensor.data
        tensor.data = original.clone()
        mapped.release(original)


def _reject_missing_matrices(name: Location, model: Any, missing_keys: Iterable[str]) -> None:
    """transformers fills them with random values, which suits only a new task's head or a pooler."""
    needed = {*model.base_model.modules(), head_of(model)}
    for key in sorted(key for key in missing_keys if key.endswith(".weight") and "pooler." not in key):
        module = model.get_submodule(key.removesuffix(".weight"))
        if module in needed and (is_linear(module) or isinstance(module, LowBitLayer | nn.Embedding)):
            raise InputError(f"{name} lacks the tensor {key}.")


def _check_format(name: Location, stored: Fields, low_bit: str | None) -> None:
    saved = saved_model.read_described_model(stored).layers.name
    if low_bit is not None and format_named(low_bit).name != saved:
        raise InputError(f"{name} was saved in {saved}. For {low_bit}, load its float original.")


def _warn_of_idle(arguments: dict[str, Any], reason: str) -> None:
    for key, value in arguments.items():
        if value:
            warnings.warn(f"{key} has no effect {reason}.", stacklevel=3)
