"""All that uses transformers' internal names. Test it before raising the version in pyproject.toml."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)


@dataclass(frozen=True)
class Place:
    key: str  # in the model's state dict
    shape: tuple[int, ...]  # of the checkpoint's tensor, were it in floats
    is_rearranged: bool  # it is only a part of that parameter, or more than that one


class CheckpointNames:
    """Where transformers puts a checkpoint's tensors: it renames some, and stacks or splits others."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        """For a model on the meta device."""
        self._model, self._state = model, model.state_dict()
        transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, WeightConverter)]

    def usual(self) -> Iterable[str]:
        """As transformers would save this model, and then as it holds it."""
        return {**self._saved, **self._state}

    def place(self, name: str) -> Place | None:
        key, pattern = self._renamed(name)
        if key not in self._state and name in self._state:
            key, pattern = name, None
        if key not in self._state:
            return None
        # Without a known shape the reader reports the mismatch.
        shape = self._part_shapes.get((key, pattern)) if pattern else None
        return Place(key, shape or tuple(self._state[key].shape), pattern is not None)

    @cached_property
    def _saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = revert_weight_conversion(self._model, dict(self._state))
        return saved

    @cached_property
    def _part_shapes(self) -> dict[tuple[str, str | None], tuple[int, ...]]:
        return {self._renamed(name): tuple(tensor.shape) for name, tensor in self._saved.items()}

    def _renamed(self, name: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        return rename_source_key(name, self._renamings, self._converters, prefix, self._state)


def model_from_config(model_class: Any, config: Any, **settings: Any) -> Any:
    return model_class._from_config(config, **settings)
