"""Picks the reader for a model's files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xpu_llm.models.checkpoint import Checkpoint, SafetensorsCheckpoint
from xpu_llm.models.gguf_checkpoint import GgufCheckpoint
from xpu_llm.models.quantized_checkpoint import QuantizedCheckpoint
from xpu_llm.models.random_checkpoint import RandomCheckpoint
from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.gguf_file import is_gguf
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.model_config import quantization_config
from xpu_llm.spec.quantization_config import read_quantization


def open_checkpoint(
    model: ModelSpec,
    config_path: Path,
    weight_paths: Sequence[Path] | None,
    overrides: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Without `weight_paths`, its weights are random."""
    if weight_paths is None:
        return RandomCheckpoint()
    if is_gguf(config_path):
        return GgufCheckpoint(config_path)
    if model.stored is None or model.stored.is_ours:
        return SafetensorsCheckpoint(weight_paths)
    config = Fields.read(config_path).overridden(overrides or {})
    return QuantizedCheckpoint(weight_paths, read_quantization(quantization_config(config)))
