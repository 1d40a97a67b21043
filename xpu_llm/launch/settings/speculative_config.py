"""The value of --speculative-config, with vLLM's keys."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.launch.settings.checks import json_object, whole_number
from xpu_llm.spec.speculation import Speculation

METHODS = LOOKUP, MTP, DRAFT_MODEL, NONE = "ngram", "mtp", "draft_model", "none"
_LOOKUP_NAMES = (LOOKUP, "[ngram]", "ngram_gpu")
NUMBER_KEYS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
TEXT_KEYS = ("method", "model", "revision", "quantization")


@dataclass(frozen=True)
class SpeculativeConfig:
    """Other methods and keys are accepted, so that vLLM's command lines serve the same text."""

    text: str
    method: str
    speculation: Speculation
    model: str | None  # that drafts
    revision: str | None
    quantization: str | None
    other_keys: tuple[str, ...]

    def __str__(self) -> str:
        return self.text


def speculative_config(text: str) -> SpeculativeConfig:
    values = {key: value for key, value in json_object(text).items() if value is not None}
    method, model, revision, quantization = (_checked(values, key, str, str) for key in TEXT_KEYS)
    most_drafts, least, most = (_checked(values, key, int, whole_number(1)) for key in NUMBER_KEYS)
    if model in _LOOKUP_NAMES and method in (None, LOOKUP):
        method, model = values.pop("model"), None
    if not (method or model):
        raise InputError('It needs "method": "mtp", "ngram" or "none", or a "model" to draft with.')
    method = (method or DRAFT_MODEL).lower()
    # vLLM also has a name for each family's head.
    method = LOOKUP if method in _LOOKUP_NAMES else MTP if method.endswith(f"_{MTP}") else method
    if method == DRAFT_MODEL and not model:
        raise InputError('The method draft_model needs a "model".')
    if least and most and least > most:
        raise InputError(f"prompt_lookup_min {least} is more than prompt_lookup_max {most}.")
    usual = Speculation()
    speculation = Speculation(
        most_drafts or usual.most_drafts,
        method == LOOKUP,
        least or usual.least_match,
        most or max(least or 0, usual.most_match),
    )
    model = model if method in (DRAFT_MODEL, MTP) else None
    own_keys = {LOOKUP: NUMBER_KEYS, DRAFT_MODEL: TEXT_KEYS, MTP: ("model", "revision")}.get(method, ())
    used = {"method", "num_speculative_tokens", *own_keys}
    others = tuple(key for key in values if key not in used)
    return SpeculativeConfig(text, method, speculation, model, revision, quantization, others)


def _checked(values: dict[str, Any], key: str, kind: type, parse: Callable[[str], Any]) -> Any:
    if (value := values.get(key)) is None:
        return None
    if type(value) is not kind:
        raise InputError(
            f"{key} must be {'a string' if kind is str else 'a whole number'}, not {json.dumps(value)}."
        )
    try:
        return parse(str(value))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
