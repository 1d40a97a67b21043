"""The flags that say where a model's files are, and how they are read and saved."""

import argparse
import json
import re
from typing import Any

from xpu_llm.cli.parser import Parser, json_object, nearest

_MEDIA_OPTIONS = {
    "image": ("count", "width", "height"),
    "video": ("count", "num_frames", "width", "height"),
    "audio": ("count", "length"),
}


def add_file_flags(parser: Parser) -> None:
    """Those that `quantize` takes too."""
    flag = parser.add_argument_group("files").add_argument
    flag("--tokenizer", help="where the tokenizer is, if not with the model")
    flag("--revision", help="a branch, tag or commit on the hub")
    flag("--download-dir", metavar="FOLDER", help="for files from the hub (default: its usual cache)")
    flag("--trust-remote-code", action="store_true", help="let the tokenizer run the model's own code")
    flag("--hf-overrides", type=json_object, metavar="JSON", help="keys that replace config.json's")
    flag("--overwrite", action="store_true", help="when saving, remove the model that the folder holds")


def add_media_flags(parser: Parser) -> None:
    flag = parser.add_argument_group("media").add_argument
    flag(
        "--language-model-only",
        action=argparse.BooleanOptionalAction,
        help="take no images, videos or audio, as no model here does yet",
    )
    flag(
        "--limit-mm-per-prompt",
        type=_media_limits,
        metavar="JSON",
        help='such as {"image": 2}; no model here takes any yet',
    )


def _media_limits(text: str) -> dict[str, Any]:
    """A count or options for each modality. Earlier versions of vLLM wrote image=2,video=0."""
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*", item) for item in text.split(",")]
    if all(pairs):
        return {pair[1].lower(): int(pair[2]) for pair in pairs if pair}
    limits = json_object(text)
    for modality, limit in limits.items():
        known = _MEDIA_OPTIONS.get(modality, ("count",))
        for key, value in (limit if isinstance(limit, dict) else {"count": limit}).items():
            if key not in known:
                raise argparse.ArgumentTypeError(f"{modality} has no option {key}.{nearest(key, known)}")
            least = 0 if key == "count" else 1
            if not ((type(value) is int and value >= least) or (value is None and least)):
                raise argparse.ArgumentTypeError(
                    f"The {key} of {modality} must be a whole number from {least}, not {json.dumps(value)}."
                )
    return limits
