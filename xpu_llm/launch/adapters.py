"""The adapters that --lora-modules lists, and the one that --model may name."""

from collections.abc import Iterator

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.adapter import read_adapter
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.launch.settings.checks import json_object
from xpu_llm.spec.adapters import AdapterSpec
from xpu_llm.spec.model import ModelSpec


def adapter_sources(args: EngineArgs, has_files: bool = True) -> Iterator[tuple[str | None, ModelSource]]:
    """Each with its name, as `AdapterSpec` has it."""
    if has_files and (source := args.adapter_as_model):
        yield None, source
    names = {*(args.served_model_name or [args.model or ""])}
    for name, path in map(_name_and_path, args.lora_modules or ()):
        if name in names:
            raise InputError(f"--lora-modules: the name {name!r} is taken already.")
        names.add(name)
        yield name, args.source(path)


def adapter_names(args: EngineArgs) -> list[str]:
    return [name for name, _ in map(_name_and_path, args.lora_modules or ())]


def read_adapters(
    args: EngineArgs, model: ModelSpec, has_files: bool, takes_images: bool
) -> tuple[AdapterSpec, ...]:
    adapters = []
    for name, source in adapter_sources(args, has_files):
        if model.pools:
            raise InputError(
                f"{source.name} is an adapter, and those are served only on models that generate."
            )
        adapters.append(adapter := read_adapter(source, name, model, takes_images))
        rank = max(matrix.rank for matrix in adapter.matrices)
        if rank > (args.max_lora_rank or rank):
            raise InputError(f"{source.name} has rank {rank}, above --max-lora-rank {args.max_lora_rank}.")
    return tuple(adapters)


def _name_and_path(text: str) -> tuple[str, str]:
    """vLLM takes JSON too."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        name, path = (json_object(text).get(key, "") for key in ("name", "path"))
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise InputError(f"--lora-modules needs NAME=PATH, not {text!r}.")
    return name, path
