"""Gives a rank its vision tower."""

import logging
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.base.errors import InputError
from xpu_llm.ipc.messages import VisionConfig, WorkerConfig
from xpu_llm.models.vision import Tower, check_tower


def tower_fault(config: WorkerConfig) -> str | None:
    """A faulty tower fails only the requests with images, since the text model is whole."""
    if (vision := config.vision) is None:
        return None
    try:
        check_tower(vision.spec, *_files(vision))
    except InputError as error:
        fault = f"The vision tower cannot be used: {error}"
        if not vision.is_optional:
            raise InputError(fault) from None
        if config.rank == 0:
            logging.getLogger(__name__).warning("Warning: requests with images will fail. %s", fault)
        return fault
    return None


def load_tower(
    config: WorkerConfig, backend: Backend, tensors: Mapping[str, Tensor], staging: Tensor
) -> Tower:
    assert config.vision is not None
    tower = Tower(config.vision.spec, config.precision, config.limits, backend, tensors)
    tower.load(*_files(config.vision), staging)
    return tower


def _files(vision: VisionConfig) -> tuple[Path, list[Path] | None]:
    return Path(vision.config_path), None if vision.weight_paths is None else list(
        map(Path, vision.weight_paths)
    )
