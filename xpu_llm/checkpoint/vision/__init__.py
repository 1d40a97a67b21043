"""Finds a model's vision tower, without torch and without downloading weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.file import read_gguf
from xpu_llm.checkpoint.gguf.file_names import models_among
from xpu_llm.checkpoint.image_processing import image_processor
from xpu_llm.checkpoint.mtp import tensor_files
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.stamps import Stamp
from xpu_llm.checkpoint.vision.mmproj import read_mmproj
from xpu_llm.checkpoint.vision.names import IN_SAFETENSORS
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.rope_config import rope_settings
from xpu_llm.spec.vision import VisionSpec
from xpu_llm.spec.vision.families import read_tower

_TYPES = ("f16", "bf16", "f32", "q8_0")  # the best first: the smallest that lose nothing
_TYPE = re.compile(rf"(?<![a-z0-9])({'|'.join(_TYPES)})(?![a-z0-9])")
_NO_NAME = re.compile(r"mmproj|model|\.gguf$|[^a-z0-9]")


@dataclass(frozen=True)
class FoundVision:
    spec: VisionSpec
    mmproj: tuple[ModelSource, str] | None = None  # a folder or a repository, and the file's name there
    filenames: tuple[str, ...] = ()  # of the model's safetensors that hold it

    def files(self, source: ModelSource) -> tuple[Path, list[Path] | None]:
        """What describes the tower and what holds it, after downloading them. None: random weights."""
        if source.load_format == "dummy":
            return source.config_file(), None
        if self.mmproj is not None:
            home, name = self.mmproj
            return (path := home.require(name)), [path]
        return source.config_file(), list(map(source.require, self.filenames)) or source.weight_files()

    def stamps(self, source: ModelSource) -> dict[str, Stamp]:
        """Of those files, by absolute path."""
        described, held = self.files(source)
        noted = source.stamps | (self.mmproj[0].stamps if self.mmproj else {})
        return {name: noted[name] for name in (str(path.absolute()) for path in (described, *(held or ())))}


def find_vision(source: ModelSource, model: ModelSpec, mmproj: str | None) -> FoundVision | None:
    """`mmproj` names a file: beside the model, by its path, or on the hub as owner/repository/file."""
    if mmproj is not None:
        return _in_mmproj(source, model, *_named_mmproj(source, mmproj))
    if source.is_gguf:
        return _beside_gguf(source, model)
    if not (config := source.config()).section("vision_config").values:
        return None
    spec = read_tower(config, image_processor(source), model)
    if source.load_format == "dummy" or not source.weight_names():
        return FoundVision(spec)
    files = tensor_files(source, IN_SAFETENSORS[spec.family].homes)
    return FoundVision(spec, filenames=tuple(sorted(set(files.values())))) if files else None


def _files_near(home: ModelSource, model_file: str) -> list[str]:
    """The GGUF files in the model's own folder, and at the top of its home."""
    if repository := home.repository:
        names = repository.files()
    else:
        top = Path(home.name).expanduser()
        paths = {*top.glob("*"), *(top / model_file).parent.glob("*")}
        names = [path.relative_to(top).as_posix() for path in paths]
    folders = PurePosixPath(model_file).parent, PurePosixPath()
    return [
        name
        for name in sorted(names)
        if name.lower().endswith(".gguf") and "/." not in f"/{name}" and PurePosixPath(name).parent in folders
    ]


def _named_mmproj(source: ModelSource, mmproj: str) -> tuple[ModelSource, str]:
    if (beside := source.gguf_home) and not Path(mmproj).expanduser().exists():
        home, (first, *_) = beside
        if mmproj in _files_near(home, first):
            return home, mmproj
    if (found := ModelSource(mmproj, hub=source.hub).gguf_home) is None:
        raise InputError(f"--mmproj must name a GGUF file, and {mmproj} is none.")
    return found[0], found[1][0]


def _beside_gguf(source: ModelSource, model: ModelSpec) -> FoundVision | None:
    assert source.gguf_home is not None
    home, (first, *_) = source.gguf_home
    near = _files_near(home, first)
    names = [name for name in near if "mmproj" in PurePosixPath(name).name.lower() and name != first]
    # A folder may collect many models, and another's tower may well have the right sizes.
    if home.repository is None and len(models_among(near)) > 1:
        names = [name for name in names if _model_name(name) in _model_name(first)]
    faults = []
    for name in sorted(names, key=lambda name: _preference(name, first)):
        try:
            return _in_mmproj(source, model, home, name)
        except InputError as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    return None


def _model_name(filename: str) -> str:
    return _NO_NAME.sub("", _TYPE.sub("", PurePosixPath(filename).name.lower()))


def _preference(name: str, model_file: str) -> tuple[int, int]:
    """First those that are named after the model."""
    own, found = _model_name(name), _TYPE.search(name.lower())
    return -len(own) * (own in _model_name(model_file)), _TYPES.index(found[0]) if found else len(_TYPES)


@contextmanager
def _headers(source: ModelSource) -> Iterator[Path]:
    with source.gguf_headers() as headers:
        yield headers or source.config_file()


def _in_mmproj(source: ModelSource, model: ModelSpec, home: ModelSource, name: str) -> FoundVision:
    text = _said_of_images(source, model)
    with _headers(ModelSource(f"{home.name}/{name}", home.revision, hub=home.hub)) as path:
        spec = read_mmproj(path, model, text)
    return FoundVision(spec, (home, name))


def _said_of_images(source: ModelSource, model: ModelSpec) -> Fields:
    """By the text model's own files."""
    if not source.is_gguf:
        outer = source.config()
        config = Fields(outer.values | outer.section("text_config").values, outer.origin)
        said = {
            "image_token_id": config.values.get("image_token_id", config.values.get("image_token_index")),
            "use_bidirectional_attention": config.values.get("use_bidirectional_attention"),
            "mrope_section": rope_settings(config).values.get("mrope_section"),
        }
        return Fields(said, outer.origin)
    with _headers(source) as path:
        settings = read_gguf(path).settings
    sections = settings.values.get(f"{settings.text('general.architecture')}.rope.dimension_sections")
    said = {
        # No key says so. Of Gemma 4's models, only the small ones with inputs for each layer are causal.
        "use_bidirectional_attention": None if model.per_layer_input else "vision",
        "mrope_section": sections[:3] if isinstance(sections, list) else None,
    }
    return Fields(said, source.name)
