"""Builds models without memory for their weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from xpu_llm.base.config_file import Fields
from xpu_llm.checkpoint.file_names import GENERATION_CONFIG_FILE
from xpu_llm.lowbit.locating import find_file, hub_arguments


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """In this thread. Buffers stay real, since a model computes some that no checkpoint holds."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def read_generation_config(model: Any, name: object, hub: dict[str, Any]) -> None:
    from transformers import GenerationConfig

    if model.can_generate() and (path := find_file(name, GENERATION_CONFIG_FILE, hub)):
        model.generation_config = GenerationConfig.from_dict(Fields.read(path).values)


@contextmanager
def pretrained_without_weights() -> Iterator[None]:
    """Meanwhile, transformers' from_pretrained reads only the configs in this thread."""
    from transformers import PreTrainedModel

    from xpu_llm.lowbit.transformers_internals import model_from_config

    original, thread = vars(PreTrainedModel)["from_pretrained"], threading.get_ident()

    def build(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        if threading.get_ident() != thread:
            return original.__func__(cls, name, *args, **kwargs)
        hub = hub_arguments(kwargs)
        if not hasattr(config := kwargs.get("config"), "to_dict"):
            settings = {
                key: value for key, value in kwargs.items() if key not in ("config", "dtype", "torch_dtype")
            }
            config = cls.config_class.from_pretrained(config or name, **settings)
        vars(config).pop("quantization_config", None)
        chosen = {key: kwargs[key] for key in ["attn_implementation"] if key in kwargs}
        model = model_from_config(cls, config, **chosen).eval()
        read_generation_config(model, name, hub)
        return model

    PreTrainedModel.from_pretrained = classmethod(build)  # type: ignore[assignment]
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = original  # type: ignore[method-assign]
