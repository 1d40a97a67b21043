"""Reads a model's chat templates from all the places in which transformers has kept them."""

import json
from collections.abc import Mapping
from pathlib import Path

from xpu_llm.base.config_file import Fields, reject_lfs_pointer
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.file_names import TEMPLATE_FOLDER

_KEY, _DEFAULT = "chat_template", "default"


def read_chat_templates(files: Mapping[str, Path]) -> str | dict[str, str] | None:
    """As a tokenizer's `chat_template`: the only one, or several by name. The tokenizer's own come first."""
    templates: dict[str, str] = {}
    if "tokenizer_config.json" in files:
        templates |= _in_json(files["tokenizer_config.json"])
    for name, path in files.items():
        if name == "chat_template.jinja" or name.startswith(f"{TEMPLATE_FOLDER}/"):
            templates[Path(name).stem if "/" in name else _DEFAULT] = _text(path)
    templates = {name: text for name, text in templates.items() if text}
    if _DEFAULT not in templates and "chat_template.json" in files:  # a processor's
        templates = _in_json(files["chat_template.json"]) | templates
    return templates if len(templates) > 1 else next(iter(templates.values()), None)


def _in_json(path: Path) -> dict[str, str]:
    fields = Fields.read(path)
    value = fields.values.get(_KEY, {})
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name", _DEFAULT)): entry.get("template") for entry in value}
    named = value if isinstance(value, dict) else {_DEFAULT: value}
    if not all(isinstance(text, str) for text in named.values()):
        raise InputError(f"{path}: {_KEY} must be a string, or a list of objects with a name and a template.")
    return named


def _text(path: Path) -> str:
    try:
        reject_lfs_pointer(path)
        with path.open("rb") as file:
            return path.read_text(json.detect_encoding(file.read(4)))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the chat template {path}: {error}.") from None
