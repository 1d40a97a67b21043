"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.file_names import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    MODELOPT_FILE,
    SHARD_INDEX_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
    WEIGHTS_FILE,
)
from xpu_llm.checkpoint.gguf.file import is_gguf
from xpu_llm.checkpoint.gguf.file_names import chosen_model, models_among, part_names
from xpu_llm.checkpoint.gguf.remote import copy_headers
from xpu_llm.checkpoint.hub import Hub, HubError, Repository
from xpu_llm.checkpoint.saved_model import check_folder
from xpu_llm.checkpoint.stamps import Stamp, changed, stamp_of

_NAMING_GGUF = "Name a GGUF file by its path, or on the hub as owner/repository:Q4_K_M."


@dataclass(frozen=True)
class ModelSource:
    """It notes each file when it first finds it, and raises if it later finds another in its place."""

    name: str  # a folder, a hub id or a GGUF file
    revision: str | None = None
    load_format: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of its config
    is_adapters_base: bool = False  # so an adapter among its files is applied
    hub: Hub = field(default_factory=Hub, kw_only=True)
    stamps: dict[str, Stamp] = field(default_factory=dict, init=False)  # by absolute path

    def gguf_files(self) -> list[Path]:
        """The model's parts if it is GGUF, after downloading them if need be."""
        if (found := self.gguf_home) is None:
            return []
        home, names = found
        if home.repository is None:  # reading the first names one that is missing
            return [
                self._noted(path) for name in names if (path := home._path(name)).exists() or name == names[0]
            ]
        return list(map(self._noted, home._whole_model(names)))

    def gguf_file(self) -> Path | None:
        """The first of them."""
        return next(iter(self.gguf_files()), None)

    @property
    def is_gguf(self) -> bool:
        return self.gguf_home is not None

    @property
    def has_gguf_tokenizer(self) -> bool:
        """A folder may have a GGUF file beside a tokenizer of its own."""
        is_own = self.load_format != "gguf" and Path(self.name, "tokenizer.json").expanduser().is_file()
        return not is_own and self.is_gguf

    @cached_property
    def gguf_home(self) -> tuple["ModelSource", list[str]] | None:
        """The folder or repository that has the model, and the names of its parts there."""
        path, (before, colon, tag) = Path(self.name).expanduser(), self.name.rpartition(":")
        is_file = not path.is_dir() and (is_gguf(path) or path.suffix.lower() == ".gguf")
        is_tagged = (
            bool(colon and before and tag) and not path.exists() and (not is_file or ":" not in before)
        )
        if self.load_format == "safetensors" and (is_file or is_tagged):
            raise InputError(f"--load-format safetensors contradicts {self.name}, which is a GGUF file.")
        if is_tagged:
            home = self._beside(before)
            if (
                not (models := home._gguf_models(with_folders=True))
                and home.repository
                and home.repository.outage
            ):
                raise home.lacks(f"a GGUF file in {tag}")
            return home, part_names(chosen_model(before, models, tag))
        if is_file and path.exists():
            return self._beside(
                str(path.parent if path.is_absolute() else Path.cwd() / path.parent)
            ), part_names(path.name)
        if is_file:
            if self.name.startswith(("/", ".", "~")) or len(path.parts) < 3 or Path(path.parts[0]).is_dir():
                raise InputError(f"The file {path} does not exist.")
            owner, repository, filename = path.as_posix().split("/", 2)
            return self._beside(f"{owner}/{repository}"), part_names(filename)
        if self._may_hold_gguf(path) and (
            models := self._gguf_models() or self._gguf_models(with_folders=True)
        ):
            return self._beside(self.name), part_names(chosen_model(self.name, models, None))
        if self.load_format == "gguf":
            raise InputError(f"--load-format gguf needs a GGUF file, and {self.name} is none. {_NAMING_GGUF}")
        return None

    def _beside(self, name: str) -> "ModelSource":
        return ModelSource(name, self.revision, hub=self.hub)

    def _may_hold_gguf(self, path: Path) -> bool:
        if self.load_format in ("gguf", "safetensors"):
            return self.load_format == "gguf"
        if path.is_dir():
            return not (path / CONFIG_FILE).exists() or not any(path.glob("*.safetensors"))
        # Repositories of GGUF files often have a config.json too.
        repository = self.repository if "gguf" in self.name.lower() else None
        return repository is not None and not any(
            name.endswith(".safetensors") for name in repository.files()
        )

    def _gguf_models(self, with_folders: bool = False) -> list[str]:
        if repository := self.repository:
            return models_among(repository.files())
        folder = self._path("")
        paths = [*folder.glob("*"), *(folder.glob("*/*") if with_folders else ())]
        return models_among(path.relative_to(folder).as_posix() for path in paths)

    def config_file(self) -> Path:
        """What describes the model: its config.json, or its GGUF file."""
        path = self.gguf_file()
        # The hub is asked only later, if the run fits.
        if Path(self.name).expanduser().is_dir() or not (path or self.has(CONFIG_FILE)):
            self.reject_adapter()
        if path is None and re.search("fp[48]", self.name, re.IGNORECASE):
            self.find(MODELOPT_FILE)  # it is read from beside the config
        return path or self.require(CONFIG_FILE)

    @contextmanager
    def gguf_headers(self) -> Iterator[Path | None]:
        """For a GGUF model that is not downloaded yet, a copy without its weights."""
        home, names = self.gguf_home or (self, [])
        if missing := names and home.repository and [name for name in names if not home.has(name)]:
            raise home.lacks(missing[0])
        if all(map(home.is_here, names)) or (repository := home.repository) is None:
            yield None
            return
        from tempfile import TemporaryDirectory  # slow, and few plans need it

        with TemporaryDirectory() as folder:
            try:
                yield (
                    Path(folder, Path(names[0]).name)
                    if copy_headers(repository, names, Path(folder))
                    else None
                )
            except InputError as error:
                raise type(error)(str(error).replace(folder, str(Path(home.name, names[0]).parent))) from None

    @property
    def holds_adapter(self) -> bool:
        is_one_file = not Path(self.name).expanduser().is_dir() and self.is_gguf
        return not is_one_file and self.has(ADAPTER_CONFIG_FILE)

    def reject_adapter(self) -> None:
        if not self.is_adapters_base and self.holds_adapter:
            raise adapter_error(self.name)

    def config(self) -> Fields:
        """config.json with the overrides."""
        return Fields.read(self.require(CONFIG_FILE)).overridden(self.overrides)

    @property
    def folder(self) -> Path | None:
        """None for a hub id."""
        path = Path(self.name).expanduser()
        if path.is_dir():
            return path
        if path.exists():
            raise InputError(f"{path} is a file. Give the model's folder, which holds config.json.")
        if cannot_be_hub_id(self.name):
            raise InputError(f"The folder {path} does not exist.")
        return None

    @property
    def repository(self) -> Repository | None:
        """None for a folder."""
        return None if self.folder else self.hub.repository(self.name, self.revision)

    def find(self, filename: str) -> Path | None:
        """The file's local path, after downloading it if need be."""
        if repository := self.repository:
            return (path := repository.find(filename)) and self._noted(path)
        path = self._path(filename)
        return self._noted(path) if os.path.lexists(path) or str(path.absolute()) in self.stamps else None

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            if (folder := self.folder) is not None:
                check_folder(folder)
            hint = f" {_NAMING_GGUF}" if filename == CONFIG_FILE and "gguf" in self.name.lower() else ""
            raise self.lacks(filename, hint)
        return path

    def lacks(self, what: str, hint: str = "") -> InputError:
        if (repository := self.repository) is None:
            return InputError(f"{self.name} has no {what}.{hint}")
        if repository.outage is not None:
            return HubError(f"Cannot get {what} of {self.name}: it is not cached, and {repository.outage}.")
        if repository.commit is None:
            return HubError(
                f"Cannot get {self.name}: it is not a folder, and the hub has no {what} for it. "
                f"Check the spelling.{hint}"
            )
        return HubError(f"{self.name} has no {what}.{hint}")

    def tokenizer_files(self) -> dict[str, Path]:
        """Those that it has, by name."""
        self.has(TOKENIZER_FILES[0])  # settles the commit that is listed
        if repository := self.repository:
            templates = repository.files_in(TEMPLATE_FOLDER)
        else:
            templates = [f"{TEMPLATE_FOLDER}/{path.name}" for path in self._path(TEMPLATE_FOLDER).glob("*")]
        names = [name for name in sorted(templates) if name.endswith(".jinja") and "/." not in name]
        return {name: path for name in (*names, *TOKENIZER_FILES) if (path := self.find(name))}

    def weight_names(self) -> list[str]:
        """Without downloading them."""
        if self.has(WEIGHTS_FILE):
            return [WEIGHTS_FILE]
        names = set()
        if (index := self.find(SHARD_INDEX_FILE)) is not None:
            shard_shapes = Fields.read(index).section("weight_map")
            names = {shard_shapes.text(tensor) for tensor in shard_shapes.values}
        if not names and (folder := self.folder) is not None:
            names = {path.name for path in folder.glob("[!.]*.safetensors")}
        return sorted(names)

    def weight_files(self) -> list[Path]:
        if self.is_gguf:
            return self.gguf_files()
        if not (names := self.weight_names()):
            raise self.lacks(f"{WEIGHTS_FILE} or {SHARD_INDEX_FILE}", " Only safetensors weights are read.")
        return self._whole_model(names)

    def is_here(self, filename: str) -> bool:
        """Or else on the hub."""
        return self.repository is None or self._path(filename).is_file()

    def read(self, filename: str, start: int, count: int) -> bytes | None:
        """A part of a file, without downloading the rest. None if that cannot be had."""
        if (repository := self.repository) and not self.is_here(filename):
            return None if repository.outage else repository.read(filename, start, count)
        path = self._path(filename)
        with suppress(OSError, OverflowError), path.open("rb") as file:
            if str(path.absolute()) not in self.stamps:
                self._noted(path)
            return os.pread(file.fileno(), count, start)
        return None

    def _whole_model(self, names: list[str]) -> list[Path]:
        paths = list(map(self.require, names))
        if repository := self.repository:
            repository.keep()
        return paths

    def has(self, filename: str) -> bool:
        return (
            repository.has(filename)
            if (repository := self.repository)
            else os.path.lexists(self._path(filename))
        )

    def _path(self, filename: str) -> Path:
        repository = self.repository
        return (repository.snapshot if repository else Path(self.name).expanduser()) / filename

    def _noted(self, path: Path) -> Path:
        if self.stamps.setdefault(str(path.absolute()), stamp := stamp_of(path)) != stamp:
            raise changed(path)
        return path


def adapter_error(name: object) -> InputError:
    return InputError(
        f"{name} holds {ADAPTER_CONFIG_FILE}, and an adapter is not applied here, so the base model would "
        "answer. Merge the adapter into it with PEFT's merge_and_unload, or use a folder without that file."
    )


def cannot_be_hub_id(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def side_files(model: ModelSource, tokenizer: ModelSource) -> dict[str, str]:
    """What goes with the config and the weights, by name.

    Fetch them before the weights: without the hub, a cache that has those is taken to be complete.
    """
    model.reject_adapter()
    files = {} if tokenizer.has_gguf_tokenizer else tokenizer.tokenizer_files()
    if not model.is_gguf and (path := model.find(GENERATION_CONFIG_FILE)):
        files[GENERATION_CONFIG_FILE] = path
    return {name: str(path.absolute()) for name, path in files.items()}


@contextmanager
def readable_by_transformers(name: str) -> Iterator[str]:
    """It rejects a byte order mark, which Windows editors add, so it gets a view with copies without one.

    No argument would do instead: it reads a shard index itself, and a model's own code may read anything.
    """
    folder, encodings = Path(name).expanduser(), {}
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        with suppress(OSError), path.open("rb") as file:
            if (encoding := json.detect_encoding(file.read(4))) != "utf-8":
                encodings[path] = encoding
    if not encodings:
        yield str(folder) if name.startswith("~") else name
        return
    from tempfile import TemporaryDirectory  # slow, and a plan does not need it

    with TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path in encodings:
                Path(view, path.name).write_text(path.read_text(encodings[path]), "utf-8")
            else:
                Path(view, path.name).symlink_to(path.absolute())
        yield view
