"""The buffers for running the sample text through a model, one layer at a time, on the host.

That run ends before any other buffer is allocated, so it needs room only where it is larger than they are.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import DIRECTIONS, MIB, ceil_div
from xpu_llm.layers.weight import Weight
from xpu_llm.memory.buffer import Buffer, Kind
from xpu_llm.memory.buffers import activations
from xpu_llm.quant.formats import SYM_INT8, RequestedPrecision
from xpu_llm.quant.sample_text import SAMPLE_TOKENS
from xpu_llm.spec.backends import backend_traits
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import ModelShard, shape_of
from xpu_llm.spec.weights import shard_weights

STRIP_ELEMENTS = 1 << 22  # of a matrix, read and multiplied at a time
_STRIP_BYTES_PER_ELEMENT = 12  # as floats, and as 8-bit codes in three layouts
_SUMMARY_BYTES_PER_COLUMN = 48 * DIRECTIONS
_LIBRARY_BYTES = 24 * MIB  # of torch's linear algebra
_BLOCK_SIZE = 16


def is_streamed(weight: Weight) -> bool:
    """Then it stays in the checkpoint, and is read when it is multiplied."""
    return weight.format is not None and not weight.stays_float


class SampleRun:
    """It is the same for every format, device and split, so they all get the same statistics."""

    def __init__(self, model: ModelSpec, threads: int, tokens: int = SAMPLE_TOKENS) -> None:
        model = model.bare
        self._model, self._cpu = model, backend_traits("cpu")
        precision = RequestedPrecision("rot4", "float32").resolve(model.dtype, model.stored)
        self.shard = ModelShard(model, precision)
        tokens = min(tokens, model.short_context or model.context_length)
        self.limits = Limits(threads, tokens, tokens, 1, _BLOCK_SIZE, ceil_div(tokens, _BLOCK_SIZE))

    @cached_property
    def weights(self) -> dict[int | None, list[Weight]]:
        """By layer."""
        found: dict[int | None, list[Weight]] = {}
        for weight in shard_weights(self.shard):
            found.setdefault(weight.layer, []).append(weight)
        return found

    def step_buffers(self) -> Iterator[Buffer]:
        shape, limits = replace(shape_of(self.shard), last=False), self.limits
        yield from activations.step_buffers(self._model, shape, limits, "float32")
        scratch, *_ = activations.op_buffers(self._model, self.shard.precision, shape, limits, self._cpu)
        widest = self._cpu.linear_scratch_bytes(SYM_INT8, limits.max_model_len, self._widest)
        yield replace(scratch, shape=(max(scratch.bytes, widest),))

    def weight_buffers(self, layer: int | None) -> Iterator[Buffer]:
        for weight in self.weights.get(layer, ()):
            if weight.format is None:
                yield Buffer(weight.buffer_name, Kind.WEIGHTS, (weight.held_rows,), "float32")
            elif not is_streamed(weight):
                size = self._cpu.matrix_bytes(weight.format, weight.held_rows, weight.columns)
                yield Buffer(weight.buffer_name, Kind.WEIGHTS, (size,))

    def cache_buffers(self, layer: int) -> Iterator[Buffer]:
        mixer = self._model.layers[layer].mixer
        held = mixer.cache_buffers(self.limits, "float32", "float32", self._cpu)
        for name, (shape, dtype) in zip(mixer.cache_names, held, strict=True):
            yield from Buffer(name, Kind.KV_CACHE, shape, dtype, layers=(layer,)).each()

    @cached_property
    def _widest(self) -> int:
        return max(w.columns for layer, own in self.weights.items() for w in own if layer is not None)

    @property
    def peak_bytes(self) -> int:
        held = [*self.step_buffers(), *self.weight_buffers(None)]
        held += (buffer for layer in self._model.shared_caches for buffer in self.cache_buffers(layer))
        layers = {layer: index for index, layer in enumerate(self._model.layers)}.values()
        own = max(sum(b.bytes for b in (*self.weight_buffers(i), *self.cache_buffers(i))) for i in layers)
        weights = [
            weight for index in layers for weight in self.weights.get(index, ()) if is_streamed(weight)
        ]
        strip = min(STRIP_ELEMENTS, max((weight.rows * weight.columns for weight in weights), default=0))
        # One expert may get every token: its inputs, its results, and their copies.
        expert = max((3 * (w.rows + w.columns) for w in weights if w.experts), default=0)
        working = _STRIP_BYTES_PER_ELEMENT * strip + _SUMMARY_BYTES_PER_COLUMN * self._widest
        working += 4 * expert * self.limits.max_model_len + _LIBRARY_BYTES
        return sum(buffer.bytes for buffer in held) + own + working


@lru_cache(maxsize=16)
def sample_run_bytes(model: ModelSpec, threads: int) -> int:
    return SampleRun(model, threads).peak_bytes
