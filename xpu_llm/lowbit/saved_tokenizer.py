"""The tokenizer that save_low_bit puts beside a model, so that the folder can be served as it is."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.chat_templates import read_chat_templates
from xpu_llm.checkpoint.file_names import is_tokenizer
from xpu_llm.checkpoint.gguf.tokenizer import write_tokenizer_files
from xpu_llm.checkpoint.hub import Hub
from xpu_llm.checkpoint.save_folder import copy_files, is_same_file, model_files
from xpu_llm.checkpoint.source import ModelSource, readable_by_transformers


def write_tokenizer(model: Any, staging: Path, target: Path) -> None:
    """The model's own, if it is on this machine. If the target has that one in other files, those."""
    if (gguf_file := getattr(model, "gguf_file", None)) is not None:
        with suppress(InputError):  # it has gone, or has no tokenizer that we read
            write_tokenizer_files(gguf_file, staging)
    else:
        copy_files(_own_files(model), staging)
    own, held = _files_in(staging), _files_in(target)
    is_copied = all(is_same_file(path, staging / name) for name, path in held.items())
    if own and not is_copied and _is_same_tokenizer(staging, target):
        for path in own.values():
            path.unlink()
        copy_files(held, staging)


def _own_files(model: Any) -> dict[str, Path]:
    if (folder := getattr(model, "files_folder", None)) is not None and (files := _files_in(folder)):
        return files
    with suppress(InputError):  # a folder that has gone
        if model.name_or_path:
            return ModelSource(str(model.name_or_path), hub=Hub(is_offline=True)).tokenizer_files()
    return {}


def _files_in(folder: Path) -> dict[str, Path]:
    paths = {name: folder / name for name in model_files(folder) if is_tokenizer(name)}
    return {name: path for name, path in paths.items() if path.is_file()}


def _is_same_tokenizer(one: Path, other: Path) -> bool:
    """`tokenizer.save_pretrained` writes the same tokenizer in other bytes."""
    from transformers import AutoTokenizer

    def essence(folder: Path) -> object:
        with readable_by_transformers(str(folder)) as location:
            tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        # It does not write what only a processor's file held.
        files = {name: path for name, path in _files_in(folder).items() if name != "chat_template.json"}
        return tokenizer.get_vocab(), tokenizer.eos_token, read_chat_templates(files)

    try:
        return essence(one) == essence(other)
    except Exception:  # the library raises whatever its parsers do
        return False
