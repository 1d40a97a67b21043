"""A GGUF file as transformers' model and tokenizer."""

import json
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.config import gguf_config, read_gguf_spec
from xpu_llm.checkpoint.gguf.file import read_gguf
from xpu_llm.checkpoint.gguf.reader import GgufCheckpoint
from xpu_llm.checkpoint.gguf.tokenizer import write_tokenizer_files
from xpu_llm.checkpoint.gguf.vocabulary import generation_config
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.lowbit.convert import Recipe, choose_targets, warn_of_surprises
from xpu_llm.lowbit.locating import find_file, hub_arguments
from xpu_llm.lowbit.transformers_internals import CheckpointNames
from xpu_llm.transformers.configs import Location, empty_model, read_config, take_dtype
from xpu_llm.transformers.placement import find_tensors, place_tensors
from xpu_llm.transformers.request import Request
from xpu_llm.transformers.streaming import commonest_scheme, stream_into


def take_file(name: Location, kwargs: dict[str, Any]) -> Path | None:
    """The file that a call names. `gguf_file` stays in `kwargs` if it is left to transformers."""
    if (filename := kwargs.get("gguf_file")) is None:
        return ModelSource(str(name)).gguf_file() if Path(name).exists() else None
    if (path := Path(filename) if Path(filename).is_file() else find_file(name, filename, kwargs)) is None:
        raise FileNotFoundError(f"{name} has no {filename}.")
    try:
        gguf_config(path)
    except InputError as error:
        warnings.warn(f"{error} transformers is left to read the file.", stacklevel=4)
        return None
    del kwargs["gguf_file"]
    return path


def is_quantized(path: Path) -> bool:
    return read_gguf_spec(path).stored is not None


def load(
    auto_class: str,
    path: Path,
    model_args: tuple[Any, ...],
    kwargs: dict[str, Any],
    request: Request,
    recipe: Recipe | None,
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report. `recipe` is for a file of floats."""
    dtype, hub = take_dtype(kwargs), hub_arguments(kwargs)
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(gguf_config(path)))
        config, rest = read_config(folder, {key: value for key, value in kwargs.items() if key not in hub})
    empty, checkpoint = empty_model(auto_class, config, rest), GgufCheckpoint(path)
    places = CheckpointNames(empty, None)
    found = find_tensors(empty, checkpoint, places, [name for name in places.usual() if name in checkpoint])
    if (scheme := commonest_scheme(found)) is not None:
        request.check_agrees(path, ("gguf",), Fields({}, str(path)), scheme)
    targets = choose_targets(empty, recipe) if recipe else []
    if recipe is not None:
        warn_of_surprises(empty, recipe, targets)
    placements = place_tensors(empty, found, {target.name: target.format for target in targets})
    model, report = stream_into(
        empty, path, placements, dtype or config.dtype, model_args, rest, lambda: load_tokenizer(path)
    )
    if model.can_generate() and rest.get("generation_config") is None:
        model.generation_config.update(**generation_config(read_gguf(path)))
    model.gguf_file = path  # save_low_bit takes the tokenizer from it
    return model, report


def load_tokenizer(path: Path) -> Any:
    with TemporaryDirectory() as folder:
        write_tokenizer_files(path, Path(folder))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.name_or_path = str(path)
    return tokenizer
