"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.gguf_file import is_gguf
from xpu_llm.spec.saved_model import check_folder

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_NAMING_GGUF = "Name a GGUF file by its path, or on the hub as owner/repository/file.gguf."


@dataclass(frozen=True)
class ModelSource:
    name: str  # a folder, a hub id or a GGUF file
    revision: str | None = None
    load_format: str | None = None

    def gguf_file(self) -> Path | None:
        """The model's file if it is GGUF, after downloading it if need be."""
        path = Path(self.name).expanduser()
        if path.is_dir():
            is_other = self.load_format == "safetensors" or (path / "config.json").exists()
            found = _only_gguf_file(path) if self.load_format == "gguf" or not is_other else None
        elif not (is_gguf(path) or path.suffix.lower() == ".gguf"):
            found = None
        elif self.load_format == "safetensors":
            raise InputError(f"--load-format safetensors contradicts {self.name}, which is a GGUF file.")
        else:
            found = path if path.exists() else self._download_gguf_file(path)
        if found is None and self.load_format == "gguf":
            raise InputError(f"--load-format gguf needs a GGUF file, and {self.name} is none. {_NAMING_GGUF}")
        return found

    def _download_gguf_file(self, path: Path) -> Path:
        if self.name.startswith(("/", ".", "~")) or len(path.parts) < 3 or Path(path.parts[0]).is_dir():
            raise InputError(f"The file {path} does not exist.")
        owner, repository, filename = path.as_posix().split("/", 2)
        return ModelSource(f"{owner}/{repository}", self.revision).require(filename)

    def config_file(self) -> Path:
        """What describes the model: its config.json, or its GGUF file."""
        return self.gguf_file() or self.require("config.json")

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

    def find(self, filename: str) -> Path | None:
        """The file's local path, after downloading it if need be."""
        if (folder := self.folder) is not None:
            return folder / filename if (folder / filename).is_file() else None
        return _download(self, filename)

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            if (folder := self.folder) is not None:
                check_folder(folder)
            hint = f" {_NAMING_GGUF}" if filename == "config.json" and "gguf" in self.name.lower() else ""
            raise InputError(f"{self.name} has no {filename}, or it could not be downloaded.{hint}")
        return path

    def weight_files(self) -> list[Path]:
        if (single := self.find(_SINGLE_FILE)) is not None:
            return [single]
        if (index := self.find(_SHARD_INDEX)) is not None:
            shards = Fields.read(index).section("weight_map")
            return [self.require(name) for name in sorted({shards.text(tensor) for tensor in shards.values})]
        if (folder := self.folder) is not None and (files := sorted(folder.glob("*.safetensors"))):
            return files
        raise InputError(
            f"{self.name} has neither {_SINGLE_FILE} nor {_SHARD_INDEX}, or they could not be downloaded. "
            "Only safetensors weights are read."
        )


def _only_gguf_file(folder: Path) -> Path | None:
    """A vision tower's file does not count, nor the hidden ones that macOS leaves on other systems' disks."""
    names = sorted(path.name for path in folder.glob("[!.]*.[gG][gG][uU][fF]"))
    if len(models := [name for name in names if "mmproj" not in name.lower()] or names) > 1:
        raise InputError(f"{folder} holds several GGUF files. Name one of them: {', '.join(models)}.")
    return folder / models[0] if models else None


def cannot_be_hub_id(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


@contextmanager
def readable_by_transformers(name: str) -> Iterator[str]:
    """It rejects a byte order mark, which Windows editors add, so it gets a view with copies without one."""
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


@cache  # each call asks the hub, even for a file that is already here
def _download(source: ModelSource, filename: str) -> Path | None:
    # Imported here because it is slow, and a folder does not need it.
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source.name, filename, revision=source.revision))
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on huggingface.co and run `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {source.revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such folder or hub model. If it is private, run `hf auth login`"
    except errors.LocalEntryNotFoundError:
        if filename != "config.json":  # offline, a file that is not in the cache counts as absent
            return None
        reason = "it is not a folder, and the hub does not serve it. Check the spelling and the network"
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # a full disk, or whatever the hub's HTTP client raises
        reason = f"downloading {filename} failed: {error}"
    raise InputError(f"Cannot get {source.name}: {reason}.")
