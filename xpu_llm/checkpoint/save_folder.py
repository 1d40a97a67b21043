"""The one rule for saving into a folder: no config, tokenizer or weights are lost unless the user says so."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB
from xpu_llm.checkpoint.file_names import (
    CONFIG_FILE,
    TEMPLATE_FOLDER,
    WEIGHTS_FILE,
    is_config,
    is_tokenizer,
    is_usual_weights,
    is_weights,
)
from xpu_llm.checkpoint.saved_model import describe_precision
from xpu_llm.quant.formats import OUR_METHOD, Precision

_STAGING_PREFIX, _STAGED = ".saving-", "model"
_METADATA_START_BYTES = 256
_MOST_NAMES = 8
# They go with their model. Alone they are no obstacle: a program saves its processor beside our files.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class SaveOrder:
    """What an engine needs to save its model."""

    folder: str
    side_files: dict[str, str]  # to copy there, by name
    overwrite: bool = False
    calibration: str | None = None


def model_files(folder: Path) -> list[str]:
    """The names of its configs, tokenizer files and weights."""
    paths = (*folder.glob("[!.]*"), *folder.glob(f"{TEMPLATE_FOLDER}/[!.]*"))
    names = (path.relative_to(folder).as_posix() for path in paths if not path.is_dir())
    return sorted(n for n in names if is_tokenizer(n) or ("/" not in n and (is_config(n) or is_weights(n))))


def check_target(order: SaveOrder, precision: Precision, source: Path | None) -> None:
    """Refuses before the work is done, as far as the files that are known by then allow."""
    folder, described = Path(order.folder), describe_precision(precision, order.calibration)

    def may_be_same(name: str) -> bool:
        if name == CONFIG_FILE:
            with suppress(InputError):
                held = Fields.read(folder / name).section("quantization_config").values
                return {key: value for key, value in held.items() if key != "matrices"} == described
        if name in order.side_files:
            return is_same_file(folder / name, Path(order.side_files[name]))
        return _is_our_weights(folder / name)

    with _naming_folder(folder):
        _check_writable(folder)
        if not order.overwrite:
            _refuse(folder, [name for name in model_files(folder) if not may_be_same(name)])
        if source is not None and folder.exists() and folder.samefile(source):
            raise InputError(f"Cannot save to {folder}: the model is read from there. Name a new folder.")


@contextmanager
def saving_into(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Gives a folder to write into, whose files reach `folder` only once all are whole on the disk."""
    with _naming_folder(folder):
        _check_writable(folder)
        held = model_files(folder)
        if not overwrite and any(is_weights(name) and not _is_our_weights(folder / name) for name in held):
            _refuse(folder, held)
        # Inside a folder that exists, since that may be a mount point.
        (parent := folder if folder.exists() else folder.parent).mkdir(parents=True, exist_ok=True)
        _remove_leftovers(folder.absolute().parent)
        with _staging(parent) as staged:
            yield staged
            _sync([*staged.rglob("*"), staged])
            if parent == folder:
                with _locked(folder):
                    _move_in(staged, folder, overwrite)
            else:
                staged.rename(folder)
            _sync([parent])


def is_same_file(one: Path, other: Path) -> bool:
    if not (one.is_file() and other.is_file() and one.stat().st_size == other.stat().st_size):
        return False
    with one.open("rb") as first, other.open("rb") as second:
        return all(block == second.read(MIB) for block in iter(lambda: first.read(MIB), b""))


def copy_files(files: Mapping[str, str | Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def _move_in(staged: Path, folder: Path, overwrite: bool) -> None:
    new = [path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()]
    same = {name for name in new if is_same_file(folder / name, staged / name)}
    taken = {name for name in new if os.path.lexists(folder / name)}
    if in_the_way := sorted({*model_files(folder), *taken} - same):
        if folders := [name for name in in_the_way if (folder / name).is_dir()]:
            raise InputError(f"Cannot save to {folder}: its {folders[0]} is a folder.")
        if not overwrite:
            _refuse(folder, in_the_way)
        _remove(folder, {*_old_model(folder), *taken} - same)
    # The weights come last and went first, so a folder that opens is whole, however a save ended.
    for name in sorted(new, key=is_weights):
        if not os.path.lexists(folder / name):
            (folder / name).parent.mkdir(exist_ok=True)
            (staged / name).replace(folder / name)


def _old_model(folder: Path) -> set[str]:
    """Weights under other names are the model's only if it has no others."""
    held = model_files(folder)
    weights = {name for name in held if is_usual_weights(name)}
    weights = weights or {name for name in held if name.endswith(".safetensors")}
    if not weights and len(whole_models := [name for name in held if is_weights(name)]) == 1:
        weights = set(whole_models)
    named: set[str] = set()
    for name in held:
        if name.endswith(".index.json") or name in (CONFIG_FILE, "tokenizer_config.json"):
            with suppress(InputError):
                named |= _named_files(Fields.read(folder / name))
    companions = {*named, *(_PROCESSOR_FILES if weights else ())} & set(os.listdir(folder))
    return {name for name in held if not is_weights(name)} | weights | companions


def _named_files(fields: Fields) -> set[str]:
    """An index's shards, and the code that came with a model."""
    classes = (c for v in fields.section("auto_map").values.values() for c in (v if type(v) is list else [v]))
    shard_shapes = fields.section("weight_map").values.values()
    return {*map(str, shard_shapes), *(f"{str(name).partition('.')[0]}.py" for name in classes if name)}


def _remove(folder: Path, names: Iterable[str]) -> None:
    templates = folder / TEMPLATE_FOLDER
    for name in sorted(names, key=is_weights, reverse=True):
        # Through a link, the files would be those of another folder.
        (templates if "/" in name and templates.is_symlink() else folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        templates.rmdir()


def _refuse(folder: Path, names: Sequence[str]) -> None:
    if names:
        listed = ", ".join(sorted(names, key=is_weights, reverse=True)[:_MOST_NAMES])
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        raise InputError(
            f"Cannot save to {folder}: it holds another model's files, or another save's ({listed}{more}). "
            "Name a new folder, or replace that model with --overwrite (in Python, overwrite=True)."
        )


def _is_our_weights(path: Path) -> bool:
    if path.name != WEIGHTS_FILE or not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{OUR_METHOD}"'.encode() in file.read(_METADATA_START_BYTES)


def _check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir():
        raise InputError(f"Cannot save to {folder}: {existing} is a file.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot save to {folder}: {existing} is not writable.")


@contextmanager
def _naming_folder(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot save to {folder}: {error.strerror or error}.") from None


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """It stays locked while its process lives, which tells it from what a killed save has left."""
    _remove_leftovers(parent)
    with ExitStack() as stack:
        staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=parent))
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        stack.enter_context(_locked(staging))
        (staging / _STAGED).mkdir()
        yield staging / _STAGED


def _remove_leftovers(parent: Path) -> None:
    for path in parent.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError), _opened(path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if all(name == _STAGED or is_weights(name) for name in os.listdir(path)):
                shutil.rmtree(path)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        with suppress(OSError):  # where there are no locks, nothing is taken for a leftover either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _sync(paths: Iterable[Path]) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
