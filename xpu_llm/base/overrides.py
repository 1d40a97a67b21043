"""--hf-overrides. As in vLLM, a key replaces the config's, but a part such as text_config is merged."""

from collections.abc import Mapping
from typing import Any

_TEXT = "text_config"
_OF_EACH_LEVEL = ("model_type", "architectures")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(config)
    parts = {key: value for key, value in overrides.items() if _is_part(key, config.get(key), value)}
    plain = {key: value for key, value in overrides.items() if key not in parts}
    for key, value in parts.items():
        result[key] = _with_older_names(_merged(config[key], value), value)
    if isinstance(text := result.get(_TEXT), dict) and _TEXT not in plain:
        # The text model's own keys would hide these.
        shared = {key: value for key, value in plain.items() if key not in _OF_EACH_LEVEL}
        result[_TEXT] = _with_older_names(text | shared, shared)
    return _with_older_names(result | plain, plain)


def _is_part(key: str, stored: object, given: object) -> bool:
    is_config = key.endswith("_config") and key != "quantization_config"
    return is_config and isinstance(stored, dict) and isinstance(given, dict)


def _merged(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return stored | {
        key: _merged(stored[key], value)
        if isinstance(value, dict) and isinstance(stored.get(key), dict)
        else value
        for key, value in given.items()
    }


def _with_older_names(config: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """transformers has renamed some settings. An override holds whichever name the config uses."""
    if "torch_dtype" in given and "dtype" not in given and "dtype" in config:
        config["dtype"] = given["torch_dtype"]
    if "rope_parameters" in given and "rope_scaling" not in given:
        config.pop("rope_scaling", None)
    if isinstance(rope := config.get("rope_parameters"), dict) and "rope_parameters" not in given:
        if isinstance(rope.get("full_attention"), dict):
            config["rope_parameters"] = rope | {"full_attention": _rope(rope["full_attention"], given)}
        else:
            config["rope_parameters"] = _rope(rope, given)
        if isinstance(given.get("rope_scaling"), dict):
            del config["rope_scaling"]
    return config


def _rope(stored: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    base = ("rope_theta", "partial_rotary_factor")
    if "rope_scaling" in given and isinstance(scaling := given["rope_scaling"] or {}, dict):
        kind = {"rope_type": scaling.get("type", "default")}
        stored = {key: stored[key] for key in base if key in stored} | kind | scaling
    return stored | {key: given[key] for key in base if key in given}
