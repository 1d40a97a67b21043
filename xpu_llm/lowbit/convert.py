"""Chooses which layers of a model become low-bit, and replaces them one at a time."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from xpu_llm.base.errors import InputError
from xpu_llm.lowbit.layers import LowBitEmbedding, LowBitLayer, LowBitLinear
from xpu_llm.lowbit.sample_run import FloatMatrix, round_rotated, sample_tokens
from xpu_llm.lowbit.weight import LowBitWeight
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.format_names import format_named
from xpu_llm.quant.formats import GROUP_SIZES, WeightFormat, vocabulary_format

_NOTABLE_SHARE = 0.25


@dataclass(frozen=True)
class Recipe:
    format: WeightFormat
    left_alone: tuple[str, ...] = ()  # parts of module names
    wider_head: bool = True
    skipped: tuple[str, ...] = ()  # as bitsandbytes' settings name modules
    spares_head: bool = False

    @classmethod
    def read(
        cls,
        low_bit: str,
        group_size: int | None,
        modules_to_not_convert: Iterable[str] | None,
        mixed_precision: bool | None,
    ) -> "Recipe":
        format, names = format_named(low_bit), modules_to_not_convert or ()
        if group_size is not None and (type(group_size) is not int or group_size not in GROUP_SIZES):
            raise InputError(f"group_size must be 32, 64 or 128, not {group_size!r}.")
        if group_size is not None and format.group_size is None:
            warnings.warn(f"group_size has no effect with {format.name}.", stacklevel=3)
        names = (names,) if isinstance(names, str) else tuple(names)
        if not all(isinstance(name, str) for name in names):
            raise InputError("modules_to_not_convert must be a list of module names.")
        return cls(format.in_groups_of(group_size), names, mixed_precision is None or bool(mixed_precision))

    def spares(self, name: str) -> bool:
        return any(part in name for part in self.left_alone) or any(
            _skips(entry, name) for entry in self.skipped
        )


def _skips(entry: str, name: str) -> bool:
    """An entry is the end of a name, or a pattern for whole words at its start."""
    words = name.split(".")
    starts = (".".join(words[:count]) for count in range(1, len(words) + 1))
    return name.endswith(entry) or any(re.fullmatch(entry.removesuffix("."), start) for start in starts)


@dataclass(frozen=True)
class Target:
    name: str
    module: nn.Module
    format: WeightFormat

    @property
    def values(self) -> Tensor:
        return weight_rows(self.module)

    @property
    def identity(self) -> tuple[int, WeightFormat, bool]:
        """Equal for layers that can share one packed matrix."""
        return id(self.module.weight), self.format, is_conv1d(self.module)


def is_conv1d(module: nn.Module) -> bool:
    # By name, since a plain torch model should not have to wait for transformers' import.
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def weight_rows(module: nn.Module) -> Tensor:
    """[outputs, inputs], or an embedding's table."""
    weight = module.get_parameter("weight").detach()
    return weight.T if is_conv1d(module) else weight


def is_linear(module: nn.Module) -> bool:
    """Not if it computes something else or has a computed weight, nor torch's attention's own projection."""
    is_plain = (
        type(module).forward is nn.Linear.forward and type(module) is not NonDynamicallyQuantizableLinear
    )
    weight = module._parameters.get("weight")
    return (is_plain or is_conv1d(module)) and type(weight) is nn.Parameter and weight.numel() > 0


def is_embedding(module: nn.Module) -> bool:
    return type(module) is nn.Embedding and module.max_norm is None


def head_of(model: nn.Module) -> nn.Module | None:
    getter = getattr(model, "get_output_embeddings", None)
    return getter() if getter else getattr(model, "lm_head", None)


def correct_tying(model: Any) -> None:
    """transformers keeps a stored head that differs from the embedding, but its config still says tied."""
    if (head := head_of(model)) is None or not hasattr(getattr(model, "config", None), "get_text_config"):
        return
    weight = head._parameters.get("weight")
    if weight is not None and sum(p is weight for _, p in model.named_parameters(remove_duplicate=False)) < 2:
        for config in (model.config, model.config.get_text_config()):
            # In an encoder-decoder model the setting may also scale the outputs.
            if getattr(config, "tie_word_embeddings", False) and not model.config.is_encoder_decoder:
                config.tie_word_embeddings = False


def choose_targets(model: nn.Module, recipe: Recipe) -> list[Target]:
    """It reads only shapes, so the model may be on the meta device."""
    head, vocabulary = head_of(model), vocabulary_format(recipe.format)
    modules = [pair for pair in model.named_modules(remove_duplicate=False) if not recipe.spares(pair[0])]

    def format_of(module: nn.Module) -> WeightFormat:
        is_wider = module is head and recipe.wider_head
        return vocabulary if is_wider else recipe.format.at_width(weight_rows(module).shape[1])

    targets = [
        Target(name, module, format_of(module))
        for name, module in modules
        if is_linear(module) and not (module is head and recipe.spares_head)
    ]
    # A tied embedding reads the head's table, if that has bits enough.
    tables = {id(t.module.weight) for t in targets if t.module is head and t.format == vocabulary}
    tied = [Target(name, m, vocabulary) for name, m in modules if is_embedding(m) and id(m.weight) in tables]
    return [*tied, *targets]


def remaining_parameters(model: nn.Module, targets: Iterable[Target]) -> Iterator[tuple[str, nn.Module, str]]:
    """Those that stay as they are: each one's full name, module and name there."""
    converted = {target.name for target in targets}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, _ in module.named_parameters(recurse=False):
            if not (path in converted and name == "weight"):
                yield f"{path}.{name}".lstrip("."), module, name


def warn_of_surprises(model: nn.Module, recipe: Recipe, targets: list[Target]) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    if unmatched := [part for part in recipe.left_alone if not any(part in name for name in names)]:
        warnings.warn(f"modules_to_not_convert: no module's name contains {unmatched}.", stacklevel=3)
    head = head_of(model) if recipe.spares_head else None
    left = {
        path: parameter.numel()
        for path, module, name in remaining_parameters(model, targets)
        if (parameter := module.get_parameter(name)).dim() > 1
        and not (isinstance(module, nn.Embedding) or module is head)
        and not (recipe.spares(path) or recipe.spares(path.removesuffix(".weight")))
    }
    if (share := sum(left.values()) / max(1, sum(p.numel() for p in model.parameters()))) > _NOTABLE_SHARE:
        largest = max(left, key=left.__getitem__)
        warnings.warn(
            f"{share:.0%} of the weights stay in floats, since they are not in plain linear layers. "
            f"The largest is {largest}.",
            stacklevel=3,
        )
    elif not targets:
        warnings.warn("No linear layer is left to convert, so the model stays as it is.", stacklevel=3)


def convert(
    model: nn.Module,
    targets: list[Target],
    load_tokenizer: Callable[[], Any],
    release: Callable[[Tensor], None] = lambda rows: None,
) -> nn.Module:
    """Empties `targets`, so that each float weight can go with its layer. `release` is told what was read."""
    shared = _rotated(
        model, [target for target in targets if target.format.is_rotated], load_tokenizer, release
    )
    queue = [(target.identity, target) for target in reversed(targets)]
    targets.clear()
    while queue:
        identity, target = queue.pop()
        if identity not in shared:
            shared[identity] = _quantized(target, release)
        model = replace_layer(model, target.name, shared[identity])
    return model


def replace_layer(model: nn.Module, name: str, packed: LowBitWeight) -> nn.Module:
    """Returns the model, which is another object only if it was that layer itself."""
    old = model.get_submodule(name)
    layer: LowBitLayer
    if isinstance(old, nn.Embedding | LowBitEmbedding):
        layer = LowBitEmbedding(packed, old.padding_idx)
    else:
        layer = LowBitLinear(
            packed, old._parameters.get("bias"), is_conv1d(old) or getattr(old, "transposed", False)
        )
    layer.train(old.training)
    if not name:
        return layer
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, layer)
    return model


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """As if it had been loaded in that type. `.to` would also round buffers, such as rotary frequencies."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if isinstance(module, LowBitWeight):
            module.dtype = dtype
    config: Any = getattr(model, "config", None)
    if hasattr(config, "dtype"):
        config.dtype = dtype


def _read(values: Tensor, release: Callable[[Tensor], None], rows: slice) -> Tensor:
    # A copy: the float formats would return the very bytes that are released.
    own = values[rows].to("cpu", torch.float32, copy=True)
    if values.is_contiguous():
        release(values[rows])
    if rows.stop == len(values):
        release(values)
    return own


def _rotated(
    model: nn.Module,
    targets: list[Target],
    load_tokenizer: Callable[[], Any],
    release: Callable[[Tensor], None],
) -> dict[object, LowBitWeight]:
    """By the targets' identities."""
    if not targets:
        return {}
    matrices = {
        t.identity: FloatMatrix(t.format, len(v := t.values), v.shape[1], v.dtype, partial(_read, v, release))
        for t in targets
    }
    by_name = {target.name: matrices[target.identity] for target in targets}
    done = round_rotated(model, head_of(model), by_name, sample_tokens(model, load_tokenizer))
    return {t.identity: done[matrices[t.identity]].to(t.values.device) for t in targets}


def _quantized(target: Target, release: Callable[[Tensor], None]) -> LowBitWeight:
    values = target.values
    packed = LowBitWeight.empty(target.format, len(values), values.shape[1], values.dtype)
    packed.fill(lambda rows: codec(target.format).quantize(_read(values, release, rows)))
    return packed.to(values.device)
