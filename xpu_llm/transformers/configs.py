"""A checkpoint's config, the arguments that change it, and the model without weights that it describes."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from xpu_llm.base.config_file import Fields
from xpu_llm.checkpoint import saved_model
from xpu_llm.checkpoint.model_config import quantization_config
from xpu_llm.lowbit.arguments import read_dtype
from xpu_llm.lowbit.empty_init import parameters_on_meta
from xpu_llm.lowbit.locating import find_file, hub_arguments

Location = str | os.PathLike[str]
CODE_ARGUMENTS = ("trust_remote_code", "code_revision")


def take_dtype(kwargs: dict[str, Any]) -> torch.dtype | None:
    older = kwargs.pop("torch_dtype", None)
    return read_dtype(kwargs.pop("dtype", None) or older)


def stored_quantization(name: Location, kwargs: dict[str, Any]) -> Fields:
    """The checkpoint's quantization_config, read before transformers can stumble over it."""
    saved_model.check_folder(Path(name))
    if (path := find_file(name, "config.json", kwargs)) is None:
        # transformers says what is wrong, unless the config comes from elsewhere.
        return Fields({}, str(name))
    saved_model.reject_ipex_llm_model(path.parent, config := Fields.read(path))
    return quantization_config(config)


def read_config(name: Location, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the arguments that change it applied, and the other arguments."""
    rest = dict(kwargs)
    if isinstance(given := rest.pop("config", None), transformers.PreTrainedConfig):
        return copy.deepcopy(given), rest
    config, unused = transformers.AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **rest)
    needed = {*hub_arguments(rest), *CODE_ARGUMENTS}
    return config, {key: value for key, value in rest.items() if key in unused or key in needed}


def empty_model(auto_class: str, config: Any, kwargs: dict[str, Any]) -> Any:
    code = {key: kwargs[key] for key in CODE_ARGUMENTS if key in kwargs}
    with parameters_on_meta():
        return getattr(transformers, auto_class).from_config(copy.deepcopy(config), **code)
