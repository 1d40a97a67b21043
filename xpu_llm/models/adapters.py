"""Loads LoRA adapters beside a decoder's weights, cut for its rank as those are."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import strips
from xpu_llm.checkpoint.reader import SafetensorsCheckpoint
from xpu_llm.layers.weight import layer_buffer_name
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.loader import Part
from xpu_llm.spec.adapters import LowRank


def load_adapters(paths: Sequence[Path], parts: Sequence[Part], decoder: Decoder) -> None:
    """`paths` has each adapter's file, and `parts` are the model's."""
    held = {(part.weight.layer, part.name): part for part in parts}
    for slot, (adapter, path) in enumerate(zip(decoder.model.adapters, paths, strict=True)):
        file = SafetensorsCheckpoint([path])
        for matrix in adapter.matrices:
            if (part := held.get((matrix.layer, matrix.part))) is not None:
                ranks, down, up = (
                    decoder.tensors[layer_buffer_name(matrix.layer, f"lora.{part.name}.{name}")][
                        slot : slot + 1
                    ]
                    for name in ("ranks", "down", "up")
                )
                ranks.fill_(matrix.rank)
                _load(file, matrix, part, down[0], up[0], path)


def _load(
    file: SafetensorsCheckpoint, matrix: LowRank, part: Part, down: Tensor, up: Tensor, path: Path
) -> None:
    def checked(values: Tensor) -> Tensor:
        if not (values := values.to(up.dtype)).isfinite().all():
            raise InputError(
                f"{matrix.module} in {path} has values that are NaN or too large for {up.dtype}."
            )
        return values

    rows, columns = part.source.shape
    first = file.find(f"{matrix.module}.lora_A.weight", (matrix.rank, columns))
    second = file.find(f"{matrix.module}.lora_B.weight", (rows, matrix.rank))
    own = part.columns or range(columns)
    for ranks in strips(range(matrix.rank), columns):
        down[ranks] = checked(first.read(ranks)[:, own.start : own.stop])
    done = 0
    for run, _ in part.runs(part.source):
        for strip in strips(run, matrix.rank):
            values = checked(second.read(strip).to(torch.float32).T * matrix.scale)
            up[: matrix.rank, done : done + values.shape[1]] = values
            done += values.shape[1]
