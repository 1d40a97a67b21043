"""Picks the reader for a model's files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xpu_llm.checkpoint.gguf.file import is_gguf
from xpu_llm.checkpoint.gguf.reader import GgufCheckpoint
from xpu_llm.checkpoint.model_config import quantization_config, read_config
from xpu_llm.checkpoint.quantized.config import read_quantization
from xpu_llm.checkpoint.quantized.reader import QuantizedCheckpoint
from xpu_llm.checkpoint.random_reader import RandomCheckpoint
from xpu_llm.checkpoint.reader import Checkpoint, SafetensorsCheckpoint
from xpu_llm.spec.model import ModelSpec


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
    config = read_config(config_path, overrides)
    return QuantizedCheckpoint(weight_paths, read_quantization(quantization_config(config)))


def open_mtp(
    model: ModelSpec, config_path: Path, weight_paths: Sequence[Path] | None, overrides: Mapping[str, Any]
) -> Checkpoint:
    """The files that hold the model's MTP head."""
    if weight_paths is None:
        return RandomCheckpoint()
    if is_gguf(config_path):
        return GgufCheckpoint(config_path, mtp_of=model)
    if not any(layer.schemes for layer in model.mtp_layers):
        return SafetensorsCheckpoint(weight_paths)
    config = read_config(config_path, overrides)
    return QuantizedCheckpoint(weight_paths, read_quantization(quantization_config(config)))
