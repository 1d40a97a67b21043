"""Fills a decoder's weights from a checkpoint, converting one slice of one tensor at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.models.checkpoint import Checkpoint, StoredTensor
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.names import checkpoint_names
from xpu_llm.models.saved_file import strips
from xpu_llm.spec.formats import Precision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.weights import Weight, model_weights


@dataclass(frozen=True)
class Part:
    """A checkpoint tensor, and the rows of a weight that it becomes."""

    name: str
    stored: StoredTensor
    weight: Weight
    first_row: int
    rows: int


def find_parts(model: ModelSpec, precision: Precision, checkpoint: Checkpoint) -> Iterator[Part]:
    for weight in model_weights(model, precision):
        first_row = 0
        for part, rows in weight.parts.items():
            shape = (rows,) if weight.format is None else (rows, weight.columns)
            names = checkpoint_names(part, weight.layer, model.tied_head)
            yield Part(names[0], checkpoint.find(names, shape), weight, first_row, rows)
            first_row += rows


def load_parts(
    parts: list[Part], decoder: Decoder, backend: Backend, buffer: Tensor, on_loading: Callable[[float], None]
) -> None:
    """`on_loading` is told the share done, after each tensor."""
    done, total = 0, sum(part.rows * part.weight.columns for part in parts)
    for part in parts:
        weight = part.weight
        for rows in strips(range(part.rows), weight.columns):
            row = part.first_row + rows.start
            if weight.format is None:
                values = part.stored.read(rows, buffer)
                decoder.tensors[weight.buffer_name][row : row + len(values)] = values[:, 0]
            else:
                encoded = part.stored.read_as(weight.format, rows, buffer)
                backend.pack(decoder.matrices[weight.buffer_name], row, encoded)
            backend.progress.value += 1
        done += part.rows * weight.columns
        on_loading(done / total)
