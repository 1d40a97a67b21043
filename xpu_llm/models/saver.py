"""Saves a loaded decoder under its checkpoint's names, as the Python API would have saved it."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.base.sizes import strips
from xpu_llm.checkpoint.file_names import CONFIG_FILE, WEIGHTS_FILE
from xpu_llm.checkpoint.names import Source, sources
from xpu_llm.checkpoint.save_folder import SaveOrder, copy_files, saving_into
from xpu_llm.checkpoint.saved_file import COLUMN_SCALES_SUFFIX, Encoding, Entry, low_bit_entry, write_weights
from xpu_llm.checkpoint.saved_model import describe_precision
from xpu_llm.checkpoint.stamps import Stamp, unchanged
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.loader import Part
from xpu_llm.models.slabs import unpack_rows
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.modules import HEAD, Prefix, modules_of


def save_decoder(
    order: SaveOrder,
    precision: Precision,
    parts: Sequence[Part],
    decoder: Decoder,
    backend: Backend,
    config: dict[str, Any],
    stamps: Mapping[str, Stamp],
) -> None:
    """`stamps` are those of the checkpoint, from which some tensors are read again."""
    model = decoder.model
    by_name: dict[str, list[tuple[Part, Source]]] = defaultdict(list)
    for part in parts:
        usual = next(sources(model, part.weight, part.name, part.expert, Prefix()))
        by_name[usual.name].append((part, usual))
    # The Python API computes in the type of the float tensors. The config may have named a narrower one.
    dtype = getattr(torch, model.dtype)
    plain = (pairs[0][0] for pairs in by_name.values() if _is_plain(pairs[0][0]))
    if not all(
        torch.equal(rows.to(dtype).float(), rows.float()) for part in plain for rows in _as_stored(part)
    ):
        dtype = torch.float32

    def unpacked(pairs: list[tuple[Part, Source]]) -> Iterator[Tensor]:
        weight = pairs[0][0].weight
        runs = (run for part, source in pairs for run in part.runs(source))
        for rows, first_row in sorted(runs, key=lambda run: run[0].start):
            for strip in strips(range(first_row, first_row + len(rows)), weight.columns):
                backend.progress.value += 1
                yield unpack_rows(backend, decoder.slabs[weight.buffer_name], strip)

    entries, others = {}, {}
    for name, pairs in by_name.items():
        part, source = pairs[0]
        if (format := part.weight.format) is None or _is_plain(part):
            entries[name] = Entry(dtype, source.shape, (rows.to(dtype) for rows in _as_stored(part)))
        else:
            encoding = Encoding(format, part.weight.columns)
            if part.weight.layer is not None and not part.expert and format.name != precision.layers.name:
                others[name.removesuffix(".weight")] = format
            if format.is_rotated:
                scales = _column_scales(part, decoder)
                entries[name + COLUMN_SCALES_SUFFIX] = Entry(torch.float32, source.shape[-1:], scales)
            entries[name] = low_bit_entry(encoding, source.shape[0], unpacked(pairs))
    config = _text_config(config) | {
        "dtype": str(dtype).removeprefix("torch."),
        "tie_word_embeddings": model.tied_head,
        "quantization_config": describe_precision(precision, order.calibration, others),
    }
    config.pop("torch_dtype", None)
    aliases = {f"{HEAD}.weight": f"{Prefix().body}{modules_of(model.family)['embedding']}.weight"}
    with saving_into(Path(order.folder), order.overwrite) as staging, unchanged(stamps):
        write_weights(staging / WEIGHTS_FILE, entries, aliases if model.tied_head else {})
        (staging / CONFIG_FILE).write_text(json.dumps(config, indent=2))
        copy_files(order.side_files, staging)


def _column_scales(part: Part, decoder: Decoder) -> Iterator[Tensor]:
    weight = part.weight
    scales = decoder.tensors[weight.column_scales_name(on_cpu=bool(weight.cpu_rows))]
    yield scales[part.column_scales_row].to("cpu", copy=True)


def _is_plain(part: Part) -> bool:
    return part.weight.format is None or part.weight.stays_float


def _as_stored(part: Part) -> Iterator[Tensor]:
    """The whole tensor that holds a part, read again: the decoder's copy may be offset or rounded."""
    columns = part.source.shape[-1] if part.weight.format else 1
    rows = range(math.prod(part.source.shape) // columns)
    if part.weight.experts:  # a bias, which is saved by expert
        ((rows, _),) = part.runs(part.source)
    return map(part.stored.read, strips(rows, columns))


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The vision tower is not saved."""
    if "model_type" not in (text := config.get("text_config") or {}):
        return config
    inherited = {key: value for key, value in config.items() if key.endswith("_token_id")}
    return inherited | dict(text)
