"""Where the files of a from_pretrained call are. transformers would take a failed download for absent."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.checkpoint.file_names import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    is_tokenizer,
)
from xpu_llm.checkpoint.hub import Hub, HubError
from xpu_llm.checkpoint.save_folder import model_files
from xpu_llm.checkpoint.source import ModelSource, adapter_error
from xpu_llm.checkpoint.stamps import stamps_of, unchanged

_HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def hub_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of from_pretrained's that say where files come from."""
    return {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}


def find_file(name: object, filename: str, kwargs: dict[str, Any]) -> Path | None:
    """Downloads it if need be."""
    with _as_transformers_fails():
        return _source(name, kwargs).find(_within(kwargs, filename))


@contextmanager
def located(name: str, kwargs: dict[str, Any]) -> Iterator[Path | None]:
    """Around a load. Binds `kwargs` to one commit, and gives the folder that has the model's files."""
    path = Path(name).expanduser()
    gguf_name = kwargs.get("gguf_file")
    if file := next((file for file in (path, Path(gguf_name or "")) if file.is_file()), None):
        with unchanged(stamps_of([file])):
            yield None
        return
    source = _source(name, kwargs)
    with _as_transformers_fails():
        if not gguf_name and source.find(_within(kwargs, ADAPTER_CONFIG_FILE)):
            raise adapter_error(name)
        first, repository = gguf_name or CONFIG_FILE, source.repository
        if source.find(_within(kwargs, first)) is None and repository and "config" not in kwargs:
            raise source.lacks(first)
        if not gguf_name and (settings := source.find(_within(kwargs, GENERATION_CONFIG_FILE))):
            Fields.read(settings)  # transformers takes a damaged one for absent too
    folder = Path(repository.snapshot if repository else path, _within(kwargs, ""))
    if repository and repository.outage:
        kwargs["local_files_only"] = True
    # A config that is named apart would be sought under the same commit.
    if repository and repository.commit and not isinstance(kwargs.get("config"), str):
        kwargs["revision"] = repository.commit
    read = [] if repository else [folder / file for file in model_files(folder) if not is_tokenizer(file)]
    with unchanged(source.stamps | stamps_of(file for file in read if file.is_file())):
        yield folder.absolute()
    if repository:
        repository.keep()


def _source(name: object, kwargs: dict[str, Any]) -> ModelSource:
    hub = Hub(kwargs.get("cache_dir"), kwargs.get("token"), bool(kwargs.get("local_files_only")))
    return ModelSource(str(name), kwargs.get("revision"), hub=hub)


def _within(kwargs: dict[str, Any], filename: str) -> str:
    return Path(kwargs.get("subfolder") or "", filename).as_posix()


@contextmanager
def _as_transformers_fails() -> Iterator[None]:
    try:
        yield
    except HubError as error:
        raise OSError(str(error)) from None
