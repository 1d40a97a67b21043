"""How config.json says that a folder is a saved low-bit model. docs/saving.md describes the format."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.quant.formats import (
    FORMATS,
    GROUP_SIZES,
    OUR_METHOD,
    Precision,
    StoredFormats,
    WeightFormat,
    vocabulary_format,
)

METHOD = OUR_METHOD
FORMAT_VERSION = 2
_IPEX_LLM_KEY = "bigdl_transformers_low_bit"
_IPEX_LLM_FILE = "bigdl_config.json"


def version_for(formats: Iterable[WeightFormat]) -> int:
    """The lowest that has them, so that older releases open what they can."""
    return 2 if any(format.is_rotated for format in formats) else 1


def describe_format(format: WeightFormat) -> dict[str, Any]:
    return {"format": format.name, "group_size": format.group_size}


def read_described_format(fields: Fields) -> WeightFormat:
    if (format := FORMATS.get(fields.text("format"))) is None:
        raise fields.invalid("format", f"one of {', '.join(FORMATS)}")
    if format.group_size is None:
        return format
    sizes = [size for size in GROUP_SIZES if format.in_groups_of(size).group_size == size]
    if (size := fields.count("group_size")) not in sizes:
        raise fields.invalid("group_size", " or ".join(map(str, sizes)))
    return format.in_groups_of(size)


def describe_model(
    formats: StoredFormats,
    float_modules: Sequence[str] = (),
    calibration: str | None = None,
    matrices: Mapping[str, WeightFormat] | None = None,
) -> dict[str, Any]:
    """Its quantization_config. `calibration` tells one calibration text from another.

    `matrices` has the modules whose format is not the usual one. A layer's first expert speaks for all.
    """
    return {
        "quant_method": METHOD,
        "format_version": version_for([formats.layers, *filter(None, [formats.head])]),
        **describe_format(formats.layers),
        "head": formats.head and describe_format(formats.head),
        **({"embedding": describe_format(formats.embedding)} if formats.embedding else {}),
        "modules_to_not_convert": list(float_modules),
        **({"matrices": {name: format.name for name, format in matrices.items()}} if matrices else {}),
        **({"calibration": calibration} if calibration else {}),
    }


def describe_precision(
    precision: Precision, calibration: str | None = None, matrices: Mapping[str, WeightFormat] | None = None
) -> dict[str, Any]:
    """That of a model which the engine saves."""
    layers, table = precision.layers, precision.vocabulary
    formats = StoredFormats(layers, table, embedding=None if table == vocabulary_format(layers) else table)
    return describe_model(formats, (), calibration, matrices)


def is_ours(quantization_config: Fields) -> bool:
    return quantization_config.values.get("quant_method") == METHOD


def read_described_model(config: Fields) -> StoredFormats:
    check_version(config.count("format_version"), config.origin)
    head, embedding = (
        read_described_format(config.section(key)) if key in config else None for key in ("head", "embedding")
    )
    return StoredFormats(read_described_format(config), head, embedding=embedding)


def read_described_matrices(config: Fields) -> dict[str, WeightFormat]:
    """In the groups of the usual format, if they are rotated too."""
    size, names = read_described_format(config).group_size, config.section("matrices")
    formats = {module: FORMATS.get(names.text(module)) for module in names.values}
    if unknown := next((module for module, format in formats.items() if format is None), None):
        raise names.invalid(unknown, f"one of {', '.join(FORMATS)}")
    return {module: f.in_groups_of(size if f.is_rotated else None) for module, f in formats.items() if f}


def check_version(version: int, origin: object) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{origin}: this low-bit model has format version {version}, from a newer xpu-llm, and this one "
            f"reads up to version {FORMAT_VERSION}. Upgrade xpu-llm, or quantize the float model again."
        )


def check_folder(folder: Path) -> None:
    """Raises if ipex-llm or a newer xpu-llm saved it."""
    config = Fields.read(path) if os.path.isfile(path := folder / "config.json") else None
    reject_ipex_llm_model(folder, config)
    if config is not None and is_ours(described := config.section("quantization_config")):
        read_described_model(described)


def reject_ipex_llm_model(folder: Path, config: Fields | None) -> None:
    if (config is not None and config.values.get(_IPEX_LLM_KEY)) or os.path.exists(folder / _IPEX_LLM_FILE):
        raise InputError(
            f"{folder} was saved by ipex-llm, as pickles in a layout of its own, which xpu-llm does not "
            "open. Load the original float model with from_pretrained(..., load_in_low_bit=...) and call "
            "save_low_bit, or serve it with --load-in-low-bit and --low-bit-save-path."
        )
