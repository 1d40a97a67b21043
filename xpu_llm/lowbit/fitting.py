"""Refuses to load or move weights that would not fit. What `generate` needs beside them is not planned."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.base.errors import RefusedError
from xpu_llm.base.sizes import format_bytes
from xpu_llm.lowbit.convert import Recipe, choose_targets, remaining_parameters
from xpu_llm.lowbit.weight import HOST, Conversion, LowBitWeight, kernels_for, outcome
from xpu_llm.memory.budget import Budget
from xpu_llm.platforms.host import available_memory_bytes
from xpu_llm.platforms.present_gpus import reported_gpu
from xpu_llm.platforms.probe import describe
from xpu_llm.quant.formats import FORMATS, WeightFormat

_SUGGESTED_FORMATS = ("sym_int8", "rot6", "rot5", "rot4", "rot3")


def check_conversion(model: nn.Module, name: str, recipe: Recipe | None, dtype: torch.dtype) -> None:
    """For a model on the meta device."""

    def need(recipe: Recipe | None) -> int:
        targets = choose_targets(model, recipe) if recipe else []
        floats = {module.get_parameter(key) for _, module, key in remaining_parameters(model, targets)}
        matrices = {t.identity: CPU.matrix_bytes(t.format, *t.values.shape) for t in targets}
        return sum(matrices.values()) + dtype.itemsize * sum(parameter.numel() for parameter in floats)

    if need(recipe) > (offered := _room(HOST)[1]):
        others = (
            replace(recipe, format=FORMATS[n]) if recipe else Recipe(FORMATS[n]) for n in _SUGGESTED_FORMATS
        )
        run = f"{name} in {recipe.format.name if recipe else str(dtype).removeprefix('torch.')}"
        _refuse(run, need(recipe), HOST, {other.format.name: need(other) for other in others}, offered)


def check_loading(name: str, size: int) -> None:
    if size > (offered := _room(HOST)[1]):
        _refuse(name, size, HOST, {}, offered)


def check_move(model: nn.Module, convert: Conversion) -> None:
    weights = [module for module in model.modules() if isinstance(module, LowBitWeight)]
    if not weights:
        return
    here = next((weight for weight in weights if not weight.stays_on_host), weights[0])
    device, dtype = outcome(convert, here.storage.device, here.dtype)
    if not (moving := [w for w in weights if w.storage.device != device and not w.stays_on_host]):
        return
    traits = kernels_for(device).traits
    floats = [p.numel() * dtype.itemsize for p in model.parameters() if p.device != device]

    def sizes(name: str | None) -> list[int]:
        return floats + [
            traits.matrix_bytes(
                FORMATS[name].at_width(w.columns) if name and w.format.name == layers.name else w.format,
                w.rows,
                w.columns,
            )
            for w in moving
        ]

    layers = commonest_format(weight.format for weight in moving)
    _, offered, cap = _room(device)
    if (needed := sum(sizes(None))) > offered:
        _refuse(
            "this model", needed, device, {name: sum(sizes(name)) for name in _SUGGESTED_FORMATS}, offered
        )
    if cap is not None and (largest := max(sizes(None))) > cap:
        raise RefusedError(
            f"Refused: one weight takes {format_bytes(largest)}, and the GPU allocates at most "
            f"{format_bytes(cap)} at once. Use cpu_embedding=True, or a format with fewer bits."
        )


def commonest_format(formats: Iterable[WeightFormat]) -> WeightFormat:
    return Counter(formats).most_common(1)[0][0]


def _room(device: torch.device) -> tuple[str, int, int | None]:
    """Its name, the bytes that it offers, and the most in one allocation."""
    if device.type == "cpu":
        return "main memory", Budget(available_memory_bytes()).device_bytes, None
    api = getattr(torch, device.type)
    gpu = reported_gpu(device.type, "torch", describe(api, device.index))
    if gpu.free_bytes is not None:  # what torch has cached is free to it
        cached = api.memory_reserved(device.index) - api.memory_allocated(device.index)
        gpu = replace(gpu, free_bytes=gpu.free_bytes + cached)
    return gpu.name, Budget(available_memory_bytes(), gpu=gpu).device_bytes, gpu.max_allocation_bytes


def _refuse(run: str, needed: int, device: torch.device, others: dict[str, int], offered: int) -> None:
    lines = [
        f"Refused: the weights of {run} need {format_bytes(needed)}, "
        f"and {_room(device)[0]} offers {format_bytes(offered)}."
    ]
    fitting = [
        f'  load_in_low_bit="{name}"    {format_bytes(size)}'
        for name, size in others.items()
        if size <= offered
    ]
    raise RefusedError(
        "\n".join(
            [*lines, "These fit:", *fitting]
            if fitting
            else [*lines, "Free some memory, or use a smaller model."]
        )
    )
