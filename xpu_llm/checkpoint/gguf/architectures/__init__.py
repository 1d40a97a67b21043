"""Turns the settings of each of GGUF's architectures into the keys of transformers' config."""

from collections.abc import Callable

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.architectures import deepseek, gemma, hybrids, llama, qwen
from xpu_llm.checkpoint.gguf.file import GgufFile
from xpu_llm.checkpoint.gguf.settings import Config, Settings, common

_ARCHITECTURES: dict[str, Callable[[Settings, Config], Config]] = {
    **llama.ARCHITECTURES,
    **qwen.ARCHITECTURES,
    **gemma.ARCHITECTURES,
    **deepseek.ARCHITECTURES,
    **hybrids.ARCHITECTURES,
}


def architecture_of(file: GgufFile) -> str:
    if (name := file.settings.text("general.architecture")) not in _ARCHITECTURES:
        raise InputError(
            f"{file.path}: the architecture {name} is not supported. Supported: {', '.join(_ARCHITECTURES)}."
        )
    return name


def shape_config(file: GgufFile) -> Config:
    """All but the model's dtype and its special tokens."""
    settings = Settings(file, architecture_of(file))
    config = common(settings)
    config |= _ARCHITECTURES[settings.architecture](settings, config)
    settings.reject_unread()
    return config
