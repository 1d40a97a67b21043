"""Writes any model with low-bit layers to a folder, and fills a model of the same shape from one."""

import copy
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import strips
from xpu_llm.checkpoint import saved_file
from xpu_llm.checkpoint.file_names import WEIGHTS_FILE
from xpu_llm.checkpoint.reader import SafetensorsCheckpoint
from xpu_llm.checkpoint.save_folder import saving_into
from xpu_llm.checkpoint.saved_model import describe_model
from xpu_llm.lowbit import fitting
from xpu_llm.lowbit.convert import head_of, is_embedding, is_linear, replace_layer, weight_rows
from xpu_llm.lowbit.layers import LowBitEmbedding, LowBitLayer, LowBitLinear
from xpu_llm.lowbit.saved_formats import regrouped, saved_formats
from xpu_llm.lowbit.saved_tokenizer import write_tokenizer
from xpu_llm.lowbit.weight import LowBitWeight
from xpu_llm.quant.formats import StoredFormats, WeightFormat, vocabulary_format

# Buffers that a model computes itself are saved too if small: `.half()` rounds rotary frequencies.
_SMALL_BUFFER_BYTES = 1 << 16


def save(model: nn.Module, save_directory: str | os.PathLike[str], overwrite: bool) -> None:
    layers = {n: m for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, LowBitLayer)}
    if not layers:
        raise InputError("This model has no low-bit layers. Load it with load_in_4bit or load_in_low_bit.")
    formats = saved_formats(model, layers)
    entries: dict[str, saved_file.Entry] = {}
    aliases: dict[str, str] = {}
    first_names: dict[object, str] = {}

    def add(name: str, data: Tensor, entry: saved_file.Entry) -> None:
        identity = data.device, data.data_ptr(), data.dtype, data.shape, data.stride()
        if data.is_meta:
            raise InputError(f"{name} has no values: it is on the meta device.")
        if (first := first_names.setdefault(identity, name)) == name:
            entries[name] = entry
        else:
            aliases[name] = first

    for name, layer in layers.items():
        add(_joined(name, "weight"), layer.packed.storage, _matrix_entry(layer.packed, formats[name]))
        if (scales := layer.packed.column_scales) is not None:
            add(
                _joined(name, f"weight{saved_file.COLUMN_SCALES_SUFFIX}"),
                scales,
                saved_file.plain_entry(scales[0]),
            )
    for name, module, key, tensor in _plain_tensors(model):
        if key not in module._non_persistent_buffers_set or (
            tensor.is_floating_point() and tensor.nbytes <= _SMALL_BUFFER_BYTES
        ):
            add(name, tensor, saved_file.plain_entry(tensor))
    with saving_into(folder := Path(save_directory).expanduser(), overwrite) as staging:
        saved_file.write_weights(staging / WEIGHTS_FILE, entries, aliases)
        if hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "to_json_file"):
            write_tokenizer(model, staging, folder)
            _write_configs(model, formats, staging)


def load(model: nn.Module, path: Path) -> nn.Module:
    """Checks everything before it changes the model, which may be on the meta device."""
    checkpoint = SafetensorsCheckpoint([path])
    if (contents := checkpoint.contents) is None:
        raise InputError(
            f"{path.parent} holds an ordinary checkpoint, not one from save_low_bit. "
            "Load it with from_pretrained(..., load_in_low_bit=...)."
        )
    fitting.check_loading(str(path.parent), path.stat().st_size)
    with safe_open(path, framework="pt") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        stored = {name: name for name in shapes} | contents.aliases
        encoded = {name: source for name, source in stored.items() if source in contents.encodings}
        stacks_experts = any(name.endswith(".experts.down_proj") for name, _ in model.named_parameters())
        if stacks_experts and any(".experts." in name for name in encoded):
            raise InputError(
                f"{path.parent} has low-bit experts, which transformers cannot hold. "
                "Open it with xpu_llm.LLM or the server, or load its float original."
            )
        plain = [slot for slot in _plain_tensors(model) if slot[0] not in encoded]
        for name, module, key, tensor in plain:
            if (
                key not in module._non_persistent_buffers_set
                and shapes.get(stored.get(name, "")) != tensor.shape
            ):
                found = f"has it as {list(shapes[name])}" if name in shapes else "lacks it"
                raise _mismatch(path, f"this one has {name} as {list(tensor.shape)}, and the file {found}")
        readers = {name: checkpoint.find(name, _layer_shape(model, name, path)) for name in encoded}

        loaded: dict[str, Tensor] = {}
        for name, module, key, _ in plain:
            if (source := stored.get(name, "")) in shapes:
                if source not in loaded:
                    loaded[source] = file.get_tensor(source).clone()  # or it would go with the file
                if key in module._parameters and not isinstance(values := loaded[source], nn.Parameter):
                    loaded[source] = nn.Parameter(values, requires_grad=values.is_floating_point())
                setattr(module, key, loaded[source])
    floats = (t.dtype for t in loaded.values() if isinstance(t, nn.Parameter) and t.is_floating_point())
    dtype = next(floats, torch.get_default_dtype())
    weights: dict[str, LowBitWeight] = {}
    for name, source in encoded.items():
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(layer, nn.Embedding) and not is_embedding(layer):  # it computes more, as Gemma's does
            layer.weight = nn.Parameter(torch.empty(layer.weight.shape, dtype=dtype))
            for rows in strips(range(layer.num_embeddings), layer.embedding_dim):
                layer.weight.data[rows] = readers[name].read(rows)
            continue
        if source not in weights:
            format, columns = contents.encodings[source].format, contents.encodings[source].columns
            weights[source] = LowBitWeight.empty(format, shapes[source][0], columns, dtype)
            weights[source].fill(partial(readers[name].read_as, format))
            if (scales := readers[name].column_scales()) is not None:
                weights[source].column_scales = scales[None]
        model = replace_layer(model, name.rpartition(".")[0], weights[source])
    return model


def _matrix_entry(packed: LowBitWeight, format: WeightFormat) -> saved_file.Entry:
    pieces = (
        regrouped(packed.encoded(rows), packed.format, format, packed.columns)
        for rows in strips(range(packed.rows), packed.columns)
    )
    return saved_file.low_bit_entry(saved_file.Encoding(format, packed.columns), packed.rows, pieces)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _plain_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each one's full name, module, name there and values."""
    for path, module in model.named_modules(remove_duplicate=False):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and not isinstance(module, LowBitWeight):
                yield _joined(path, key), module, key, tensor


def _layer_shape(model: nn.Module, name: str, path: Path) -> tuple[int, ...]:
    try:
        layer = model.get_submodule(name.rpartition(".")[0])
    except AttributeError:
        layer = None
    if isinstance(layer, LowBitLayer):
        return layer.packed.rows, layer.packed.columns
    if layer is None or not (is_linear(layer) or isinstance(layer, nn.Embedding)):
        raise _mismatch(path, f"this one has no linear layer for {name}")
    return tuple(weight_rows(layer).shape)


def _mismatch(path: Path, detail: str) -> InputError:
    return InputError(f"{path} was saved from another model: {detail}.")


def _write_configs(model: Any, formats: dict[str, WeightFormat], folder: Path) -> None:
    head = head_of(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    linear = {n: formats[n] for n, m in modules.items() if isinstance(m, LowBitLinear) and m is not head}
    head_format = next(
        (formats[n] for n, m in modules.items() if m is head and isinstance(m, LowBitLinear)), None
    )
    layers, others = fitting.commonest_format((linear or formats).values()), {}
    embedding = None
    if rotated := [format for format in linear.values() if format.is_rotated]:
        # Each width has its own groups, and `auto` gave each matrix its own bits.
        layers = fitting.commonest_format(rotated).in_groups_of(max(f.group_size or 0 for f in rotated))
        others = {name: format for name, format in linear.items() if format.name != layers.name}
        tables = (formats[n] for n, module in modules.items() if isinstance(module, LowBitEmbedding))
        embedding = next((format for format in tables if format != vocabulary_format(layers)), None)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = describe_model(
        StoredFormats(layers, head_format, embedding=embedding),
        [name for name, module in modules.items() if is_linear(module)],
        matrices=others,
    )
    if getattr(model, "_auto_class", None) is not None:  # its code came with the checkpoint
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # Not save_pretrained, which refuses settings that it merely warns of when loading.
        model.generation_config.to_json_file(folder / "generation_config.json")
