"""From a model's files to transformers' tokenizer."""

from functools import partial
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.chat_templates import read_chat_templates
from xpu_llm.checkpoint.file_names import CONFIG_FILE, VOCABULARY_FILES
from xpu_llm.checkpoint.gguf.tokenizer import load_tokenizer
from xpu_llm.checkpoint.source import ModelSource, readable_by_transformers
from xpu_llm.checkpoint.stamps import unchanged
from xpu_llm.frontend.lean_loading import load_merges_last


def load_pretrained(source: ModelSource, trust_remote_code: bool) -> Any:
    """Its `chat_template` is None, a string, or a dict if the model has several."""
    if (gguf := source.tokenizer_gguf_file()) is not None:
        with unchanged(source.stamps):
            return load_tokenizer(gguf)
    files = source.tokenizer_files()
    # Without one of these, transformers builds an empty tokenizer and says nothing.
    if not files.keys() & VOCABULARY_FILES:
        raise source.lacks("tokenizer.json", " Name a model that has one with --tokenizer.")
    source.find(CONFIG_FILE)  # it has a say in which class transformers picks
    config = Fields.read(path).values if (path := files.get("tokenizer_config.json")) else {}
    for name in config.get("fast_tokenizer_files") or ():
        source.find(str(name))
    with unchanged(source.stamps):
        try:
            tokenizer = _load(source, trust_remote_code and "auto_map" in config)
        except Exception as error:  # the library raises whatever its parsers do
            for path in files.values():
                if path.suffix == ".json":
                    Fields.read(path)  # names a damaged file better than the library does
            raise InputError(f"Cannot load the tokenizer of {source.name}: {error}") from None
        tokenizer.chat_template = read_chat_templates(files) or tokenizer.chat_template
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {source.name} is not supported: it needs a tokenizer.json.")
    return tokenizer


def _load(source: ModelSource, runs_own_code: bool) -> Any:
    from transformers import AutoTokenizer  # slow, and not needed by a run that is refused

    where: dict[str, Any] = {}
    if repository := source.repository:
        # transformers would take a file that the hub fails to send for absent. Only code is left to fetch.
        is_complete = not runs_own_code or repository.outage is not None
        where = {"revision": repository.commit, "cache_dir": source.hub.cache_dir}
        where["local_files_only"] = is_complete
    with readable_by_transformers(source.name) as location:
        load = partial(AutoTokenizer.from_pretrained, location, trust_remote_code=runs_own_code, **where)
        # A model's own code may do anything with the merges.
        return load() if runs_own_code else load_merges_last(load)
