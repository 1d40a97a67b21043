"""Builds a transformers model from placed tensors, reading a few rows of one of them at a time."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import strips
from xpu_llm.lowbit import fitting
from xpu_llm.lowbit.convert import correct_tying, head_of, replace_layer
from xpu_llm.lowbit.locating import hub_arguments
from xpu_llm.lowbit.sample_run import FloatMatrix, round_rotated, sample_tokens
from xpu_llm.lowbit.weight import LowBitWeight
from xpu_llm.quant.schemes import Scheme
from xpu_llm.transformers.configs import CODE_ARGUMENTS
from xpu_llm.transformers.placement import Found, Placement


@dataclass(frozen=True)
class _Unread:
    """Like a safetensors slice, which transformers reads only when it needs it."""

    found: Found
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        shape, stored = self.found.shape, self.found.stored
        columns = shape[-1] if len(shape) > 1 else 1
        count = math.prod(shape) // columns
        height = shape[1] if len(shape) == 3 and ".experts." in self.found.name else count
        # Vectors are small, and a model may want some of them in float32.
        values = torch.empty(count, columns, dtype=self.dtype if len(shape) > 1 else torch.float32)
        for first in range(0, count, height):  # one read stays within one expert
            for rows in strips(range(first, first + height), columns):
                values[rows] = stored.read(rows)
        return values.view(shape)[index]


def commonest_scheme(found: list[Found]) -> Scheme | None:
    """None if all are floats."""
    schemes = [scheme for tensor in found if (scheme := tensor.scheme)]
    counts = Counter(scheme.name for scheme in schemes)
    return max(schemes, key=lambda scheme: counts[scheme.name], default=None)


def stream_into(
    empty: Any,
    name: object,
    placements: list[Placement],
    dtype: torch.dtype,
    model_args: tuple[Any, ...],
    kwargs: dict[str, Any],
    load_tokenizer: Callable[[], Any] = lambda: None,
) -> tuple[Any, dict[str, Any]]:
    """A model like `empty`, and transformers' report. That ties, renames and stacks the floats."""
    if conversions := sorted({text for placed in placements if (text := placed.conversion(dtype))}):
        has_experts = any(placed.needs_floats and ".experts." in placed.found.name for placed in placements)
        advice = " xpu_llm.LLM and the server keep experts in few bits." if has_experts else ""
        warnings.warn(f"Held wider than {name} stores them: {'; '.join(conversions)}.{advice}", stacklevel=5)
    fitting.check_loading(str(name), sum(placed.held_bytes(dtype) for placed in placements))
    stand_in = torch.zeros((), dtype=dtype)  # takes no memory at any shape
    state = {
        p.found.name: _Unread(p.found, dtype) if p.needs_floats else stand_in.expand(p.found.place.shape)
        for p in placements
    }
    for config in (empty.config, empty.config.get_text_config()):
        vars(config).pop("quantization_config", None)
    spent = {*hub_arguments(kwargs), *CODE_ARGUMENTS}  # they say where files come from
    kwargs = {key: value for key, value in kwargs.items() if key not in spent}
    model, report = type(empty).from_pretrained(
        None,
        *model_args,
        config=empty.config,
        state_dict=state,
        dtype=dtype,
        output_loading_info=True,
        **kwargs,
    )
    _check_complete(model, name, report["missing_keys"])
    correct_tying(model)
    rotated: dict[str, FloatMatrix] = {}
    for placed in placements:
        if placed.format is not None and placed.format.is_rotated:
            rows, columns = placed.found.shape
            matrix = FloatMatrix(placed.format, rows, columns, dtype, placed.found.stored.read)
            rotated |= dict.fromkeys(placed.layers, matrix)
        elif placed.format is not None:
            rows, columns = placed.found.shape
            packed = LowBitWeight.empty(placed.format, rows, columns, dtype)
            stored, scheme = placed.found.stored, placed.found.scheme
            if scheme is not None and scheme.is_permuted:
                packed.order, stored = stored.reordered(columns)
            packed.fill(partial(stored.read_as, packed.format))
            for layer in placed.layers:
                replace_layer(model, layer, packed)
    if rotated:
        done = round_rotated(model, head_of(model), rotated, sample_tokens(model, load_tokenizer))
        for layer, matrix in rotated.items():
            replace_layer(model, layer, done[matrix])
    model.is_ready_quantized = any(placed.found.scheme for placed in placements)
    return model, report


def _check_complete(model: Any, name: object, missing_keys: set[str]) -> None:
    """transformers fills a gap with random values, which suits only a new task's head or a pooler."""
    needed = {*model.base_model.modules(), head_of(model)}
    for key in sorted(missing_keys):
        if model.get_submodule(key.rpartition(".")[0]) in needed and "pooler." not in key:
            raise InputError(f"{name} lacks the tensor {key}.")
