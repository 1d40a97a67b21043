"""A few models that can be planned offline. The figures are from each one's config.json on the hub."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.checkpoint.model_config import model_spec
from xpu_llm.spec.model import ModelSpec


def popular_models(overrides: Mapping[str, Any] | None = None) -> dict[str, ModelSpec]:
    """By their hub ids."""
    entries = Fields.read(Path(__file__).with_suffix(".json"))
    return {name: model_spec(entries.section(name).overridden(overrides or {})) for name in entries.values}
