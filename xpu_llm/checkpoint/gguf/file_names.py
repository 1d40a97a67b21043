"""What the names of GGUF files say: which are parts of one model, and in which quantization."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from xpu_llm.base.errors import InputError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_BESIDE_MODELS = re.compile(r"mmproj|^(mtp-|imatrix)|imatrix\.gguf$", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z0-9])((?:UD-)?(?:I?Q\d\w*|B?F16|F32|MXFP4\w*))(?=[.-])", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """Of all the files of its model, in order."""
    if (found := _PART.fullmatch(name)) is None or not int(found[3]):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}{found[4]}" for number in range(1, int(found[3]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each. A vision tower's file does not count, nor the hidden ones that macOS leaves."""
    files = [name for name in names if name.lower().endswith(".gguf") and "/." not in f"/{name}"]
    models = [name for name in files if not _BESIDE_MODELS.search(PurePosixPath(name).name)] or files
    return sorted({part_names(name)[0] for name in models})


def chosen_model(home: str, models: list[str], tag: str | None) -> str:
    """`home` is a folder or a repository, and `tag` what followed its colon."""
    matches = models
    if tag is not None:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?=[.-])", re.IGNORECASE)
        exact = [name for name in models if _tag_of(name) == tag.upper() or name == tag]
        matches = exact or [name for name in models if word.search(PurePosixPath(name).name)]
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise InputError(f"{home} has no GGUF file.")
    offered = matches or models
    tags = [_tag_of(name) for name in offered]
    choices = offered if "" in tags or len(set(tags)) < len(tags) else tags
    finding = "holds several GGUF files" if matches else f"has no GGUF file in {tag}"
    raise InputError(
        f"{home} {finding}. Name one of them, as in {home}:{choices[0]}. It has {', '.join(choices)}."
    )


def _tag_of(name: str) -> str:
    found: list[str] = _QUANTIZATION.findall(PurePosixPath(name).name)
    return found[-1].upper() if found else ""
