"""Fills a decoder's weights from a checkpoint, converting one slice of one tensor at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.models.checkpoint import Checkpoint, StoredTensor
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.names import Source, sources
from xpu_llm.models.saved_file import strips
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.formats import Precision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.modules import PREFIXES
from xpu_llm.spec.weights import Weight, model_weights, rows_before


@dataclass(frozen=True, slots=True)
class Part:
    """Rows of a checkpoint's tensor, and the rows of a weight that they become."""

    name: str
    expert: int
    weight: Weight
    source: Source
    stored: StoredTensor

    @property
    def rows(self) -> int:
        return self.weight.parts[self.name]

    def runs(self, source: Source) -> Iterator[tuple[range, int]]:
        """Rows of the source that lie together, each with the weight's row at which they start."""
        first = self.expert * self.weight.expert_stride + rows_before(self.weight.parts, self.name)
        length = self.rows // source.runs
        for run in range(source.runs):
            start = source.first + run * source.stride
            yield range(start, start + length), first + run * length


def find_parts(model: ModelSpec, precision: Precision, checkpoint: Checkpoint) -> Iterator[Part]:
    prefix = next((p for p in PREFIXES if checkpoint.has_prefix(f"{p.body}layers.")), PREFIXES[0])
    for weight in model_weights(model, precision):
        for expert in range(weight.experts or 1):
            for name in weight.parts:
                places = list(sources(model, weight, name, expert, prefix))
                source = next((place for place in places if place.name in checkpoint), places[0])
                stored = checkpoint.find(source.name, source.shape, either_way=weight.stays_float)
                yield Part(name, expert, weight, source, stored)


def load_parts(
    parts: list[Part], decoder: Decoder, backend: Backend, buffer: Tensor, on_loading: Callable[[float], None]
) -> None:
    """`on_loading` is told the share done, after each weight's part."""
    done, total = 0, sum(part.rows * part.weight.columns for part in parts)
    norms_from_zero = FAMILIES[decoder.model.family].norms_from_zero
    for part in parts:
        weight, stored = part.weight, part.stored
        if weight.is_permuted:
            order, stored = stored.reordered(weight.columns)
            decoder.tensors[weight.order_name][:] = order
        for run, first_row in part.runs(part.source):
            for rows in strips(run, weight.columns):
                row = first_row + rows.start - run.start
                if weight.format is None:
                    values = stored.read(rows, buffer)[:, 0].float()
                    # The norm of a recurrent state's output is an ordinary one in every family.
                    from_zero = norms_from_zero and part.name.endswith("_norm") and part.name != "state_norm"
                    decoder.tensors[weight.buffer_name][row : row + len(values)] = values + from_zero
                else:
                    encoded = stored.read_as(weight.format, rows, buffer)
                    backend.pack(decoder.matrices[weight.buffer_name], row, encoded)
                backend.progress.value += 1
        done += part.rows * weight.columns
        if part.expert + 1 >= weight.experts:
            on_loading(done / total)
