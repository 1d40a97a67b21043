"""Fills a decoder's weights from a checkpoint, converting one slice of one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.base.sizes import ROTATED_SLICE_ELEMENTS, ceil_div, strips
from xpu_llm.checkpoint.column_slice import ColumnSlice
from xpu_llm.checkpoint.names import Source, sources
from xpu_llm.checkpoint.reader import Checkpoint, FileTensor, StoredTensor
from xpu_llm.checkpoint.views import Transposed, as_held
from xpu_llm.layers.weight import Weight, rows_before
from xpu_llm.models.cached_strips import CachedStrips
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.rotated_loader import RotatedLoader, RoundedWeights
from xpu_llm.models.slabs import pack_rows
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.rotation import one_thread
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.modules import POOLING_PREFIXES, PREFIXES
from xpu_llm.spec.shards import ModelShard
from xpu_llm.spec.weights import model_weights, shard_weights


@dataclass(frozen=True, slots=True)
class Part:
    """Rows of a checkpoint's tensor, and the rows of a weight that they become."""

    name: str
    expert: int
    weight: Weight
    source: Source
    stored: StoredTensor
    whole: Weight  # the weight as one rank would hold it
    held: tuple[range, ...]  # of the whole part's rows
    columns: range | None  # likewise, if not all
    whole_expert: int  # its number among those of all ranks

    @property
    def rows(self) -> int:
        return self.weight.parts[self.name]

    @property
    def column_scales_row(self) -> int:
        return self.expert if self.weight.has_own_inputs else 0

    @property
    def is_converted(self) -> bool:
        """Floats count as copied, since casting them is as quick as reading them from a cache."""
        format, stored = self.weight.format, self.stored
        whole = stored.whole if isinstance(stored, ColumnSlice) else stored
        return format is not None and format.group_size is not None and not whole.is_held_in(format)

    def strips(self, source: Source) -> Iterator[tuple[int, slice]]:
        """The weight's row at which each starts, and its rows of the source."""
        format, width = self.weight.format, self.whole.columns
        if self.weight.is_rotated:
            cut = partial(strips, columns=width, elements=ROTATED_SLICE_ELEMENTS)
        elif format is not None and self.name != "key_up" and self.stored.is_held_in(format):
            cut = partial(strips, columns=ceil_div(format.row_bytes(width), 4))  # as the buffer takes
        else:
            cut = partial(strips, columns=width)
        for run, first_row in self.runs(source):
            yield from ((first_row + rows.start - run.start, rows) for rows in cut(run))

    def runs(self, source: Source) -> Iterator[tuple[range, int]]:
        """Rows of the source that lie together, each with the weight's row at which they start."""
        row = self.expert * self.weight.expert_stride + rows_before(self.weight.parts, self.name)
        length = self.whole.parts[self.name] // source.runs
        for held in self.held:
            for run in range(held.start // length, ceil_div(held.stop, length)):
                within = range(max(0, held.start - run * length), min(length, held.stop - run * length))
                start = source.first + run * source.stride
                yield range(start + within.start, start + within.stop), row
                row += len(within)


def shard_parts(shard: ModelShard, checkpoint: Checkpoint, of_mtp: bool = False) -> Iterator[Part]:
    """Those of the model itself, or those of its MTP head."""
    model = shard.model
    prefixes, home = (*PREFIXES, *POOLING_PREFIXES), FAMILIES[model.family].layers_home
    prefix = next((p for p in prefixes if checkpoint.has_prefix(f"{p.body}{home}.")), PREFIXES[0])
    wholes = {(w.layer, name): w for w in model_weights(model, shard.precision) for name in w.parts}
    for weight in shard_weights(shard):
        if weight.constant is not None or of_mtp != ((weight.layer or 0) >= len(model.layers)):
            continue
        for (place, expert), name in product(enumerate(_copies(shard, weight)), weight.parts):
            whole = wholes.get((weight.layer, name)) or wholes[None, "embedding"]  # a tied head's copy
            places = list(sources(model, whole, name if name in whole.parts else "embedding", expert, prefix))
            source = next((found for found in places if found.name in checkpoint), places[0])
            stored = checkpoint.find(source.name, source.shape, either_way=weight.stays_float or of_mtp)
            stored = as_held(stored, source, is_vector=weight.format is None)
            if name not in whole.parts:
                whole = replace(whole, parts={name: whole.rows})
            held, columns = _cut(shard, weight, name)
            if columns is not None:
                has_codes = (model.stored or of_mtp) and not (
                    whole.is_permuted or isinstance(stored, FileTensor)
                )
                stored = ColumnSlice(stored, columns, whole.format if has_codes else None)
            held = held or (range(whole.parts[name]),)
            yield Part(name, place, weight, source, stored, whole, held, columns, expert)


def _copies(shard: ModelShard, weight: Weight) -> range:
    """The experts or the heads that a rank has of a weight."""
    if weight.layer is not None and weight.experts:
        return shard.layers[weight.layer].feed_forward.held_range
    if weight.layer is not None and weight.heads:
        return shard.cuts[weight.layer].rows.get("heads", [range(weight.heads)])[0]
    return range(1)


def _cut(shard: ModelShard, weight: Weight, part: str) -> tuple[tuple[range, ...] | None, range | None]:
    """The rows and the columns that a rank has of a part. None: all."""
    if weight.layer is None:
        is_cut = shard.parallel.tensor > 1 and weight.format is not None and not weight.stays_float
        return (shard.vocabulary,) if is_cut else None, None
    cut = shard.cuts[weight.layer]
    return cut.rows.get(part.removesuffix("_bias")), cut.columns.get(part)


def load_parts(
    parts: list[Part],
    decoder: Decoder,
    backend: Backend,
    buffer: Tensor | None,
    on_loading: Callable[[float], None],
    rounded: RoundedWeights | None = None,
    cached: CachedStrips | None = None,
) -> None:
    """`on_loading` is told the share done, after each weight's part."""
    done, total = 0, sum(part.rows * part.weight.columns for part in parts)
    rotated = RotatedLoader(rounded)
    # Packing alone is many small copies, after each of which torch's threads would wait for each other.
    with one_thread() if cached and cached.is_reading else nullcontext():
        for part in parts:
            weight = part.weight
            if weight.is_rotated:
                _load_rotated(part, decoder, backend, rotated, cached)
            else:
                _load(part, decoder, backend, buffer, cached)
            done += part.rows * weight.columns
            if part.expert + 1 >= (weight.experts or weight.heads):
                on_loading(done / total)


def _load_rotated(
    part: Part, decoder: Decoder, backend: Backend, rotated: RotatedLoader, cached: CachedStrips | None
) -> None:
    weight, scales = part.weight, rotated.column_scales(part)
    for name in {weight.column_scales_name(on_cpu) for on_cpu in (False, True)} & decoder.tensors.keys():
        decoder.tensors[name][part.column_scales_row].copy_(scales)
    for row, rows in part.strips(part.source):
        convert = partial(rotated.encoded, part, rows)
        encoded = cached.encoded(part, rows, convert) if cached else convert()
        pack_rows(backend, decoder.slabs[weight.buffer_name], row, encoded)
        backend.progress.value += 1


def _load(
    part: Part, decoder: Decoder, backend: Backend, buffer: Tensor | None, cached: CachedStrips | None
) -> None:
    family = FAMILIES[decoder.model.family]
    weight, stored, source = part.weight, part.stored, part.source
    if part.name == "key_up":
        stored, source = (
            Transposed(stored, slice(source.first, source.first + weight.columns)),
            replace(source, first=0),
        )
    if weight.is_permuted:
        order, stored = stored.reordered(weight.columns)
        decoder.tensors[weight.order_name][:] = order
    for row, rows in part.strips(source):
        if weight.format is None:
            from_zero = (
                family.norms_from_zero and part.name.endswith("_norm") and part.name not in family.plain_norms
            )
            scale = decoder.model.logit_scale if part.name == "final_norm" else 1
            values = (stored.read(rows, buffer)[:, 0].float() + from_zero) * scale
            for name in {weight.buffer_name, weight.cpu_name} & decoder.tensors.keys():
                decoder.tensors[name][row : row + len(values)] = values
        else:
            convert = partial(_encoded, stored, weight.format, rows, backend, buffer)
            encoded = cached.encoded(part, rows, convert) if cached else convert()
            pack_rows(backend, decoder.slabs[weight.buffer_name], row, encoded)
        backend.progress.value += 1


def _encoded(
    stored: StoredTensor, format: WeightFormat, rows: slice, backend: Backend, buffer: Tensor | None
) -> Tensor:
    if isinstance(stored, FileTensor):
        return backend.quantize(format, stored.read(rows, buffer))
    return stored.read_as(format, rows, buffer)
