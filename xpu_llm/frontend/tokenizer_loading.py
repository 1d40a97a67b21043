"""From a model's files to transformers' tokenizer."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.chat_templates import read_chat_templates
from xpu_llm.checkpoint.file_names import CONFIG_FILE, VOCABULARY_FILES
from xpu_llm.checkpoint.gguf.tokenizer import load_tokenizer
from xpu_llm.checkpoint.source import ModelSource, readable_by_transformers
from xpu_llm.checkpoint.stamps import unchanged
from xpu_llm.frontend.lean_loading import load_merges_last

_BERT_VOCABULARY = "vocab.txt"


def load_pretrained(source: ModelSource, trust_remote_code: bool) -> Any:
    """Its `chat_template` is None, a string, or a dict if the model has several."""
    if source.has_gguf_tokenizer and (gguf := source.gguf_file()):
        with unchanged(source.stamps):
            return load_tokenizer(gguf)
    files = source.tokenizer_files()
    # Without a vocabulary, transformers builds an empty tokenizer and says nothing.
    if not files.keys() & VOCABULARY_FILES:
        if (word_list := source.find(_BERT_VOCABULARY)) is None:
            raise source.lacks("tokenizer.json", " Name a model that has one with --tokenizer.")
        files[_BERT_VOCABULARY] = word_list
    config = Fields.read(path).values if (path := files.get("tokenizer_config.json")) else {}
    # The model's config has a say in which class transformers picks.
    others = (CONFIG_FILE, *map(str, config.get("fast_tokenizer_files") or ()))
    found = files | {name: path for name in others if Path(name).name == name and (path := source.find(name))}
    with unchanged(source.stamps), TemporaryDirectory() as folder:
        try:
            runs_own_code = trust_remote_code and "auto_map" in config
            tokenizer = (
                _load_with_code(source) if runs_own_code else _load_copy(source.name, found, Path(folder))
            )
        except Exception as error:  # the library raises whatever its parsers do
            for path in (path for path in found.values() if path.suffix == ".json"):
                Fields.read(path)  # names a damaged file better than the library does
            raise InputError(f"Cannot load the tokenizer of {source.name}: {error}") from None
        tokenizer.chat_template = read_chat_templates(files) or tokenizer.chat_template
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {source.name} is not supported: it needs a tokenizer.json.")
    return tokenizer


def _load_copy(name: str, files: Mapping[str, Path], folder: Path) -> Any:
    """transformers rejects a byte order mark, and would take a file that the hub fails to send for absent."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig  # slow, so not before a run fits

    whole = files.get("tokenizer.json")
    for filename, path in files.items():
        if path == whole and _is_plain_json(path):  # too large to hold as objects
            continue
        if filename.endswith(".json"):
            (copy := folder / filename).write_text(json.dumps(json.loads(path.read_bytes())))
            whole = copy.rename(folder / "whole") if path == whole else whole
        elif not filename.endswith(".jinja"):
            shutil.copyfile(path, folder / filename)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError):  # as AutoTokenizer does
        config = PreTrainedConfig.from_pretrained(folder)
    config.name_or_path = name  # which also has a say in the class
    load = partial(AutoTokenizer.from_pretrained, folder, config=config, trust_remote_code=False)
    tokenizer = load() if whole is None else load_merges_last(load, whole, folder / "tokenizer.json")
    tokenizer.name_or_path = name
    return tokenizer


def _is_plain_json(path: Path) -> bool:
    with suppress(ValueError):
        return bool(msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw]))
    return False


def _load_with_code(source: ModelSource) -> Any:
    from transformers import AutoTokenizer

    where: dict[str, Any] = {}
    if repository := source.repository:
        where = {"revision": repository.commit, "cache_dir": source.hub.cache_dir}
        where["local_files_only"] = repository.outage is not None
    with readable_by_transformers(source.name) as location:
        return AutoTokenizer.from_pretrained(location, trust_remote_code=True, **where)
