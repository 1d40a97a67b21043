"""The float original of a low-bit decoder. Its matrices stay in the checkpoint, and are read as needed."""

from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_int64
from dataclasses import replace

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.ops import Matrix, Ops
from xpu_llm.backends.reference.backend import ReferenceBackend
from xpu_llm.base.sizes import strips
from xpu_llm.layers.weight import Weight
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.loader import Part
from xpu_llm.quant.formats import FORMATS


class FloatWeights:
    """Knows a decoder's matrices by their storage."""

    def __init__(self, decoder: Decoder, parts: Sequence[Part]) -> None:
        self._parts: dict[int, dict[int, list[Part]]] = defaultdict(lambda: defaultdict(list))  # by expert
        for part in parts:
            if part.weight.format is not None:
                (slab,) = decoder.slabs[part.weight.buffer_name]  # only a GPU needs several
                self._parts[slab.matrix.storage.data_ptr()][part.expert].append(part)

    def weight(self, matrix: Matrix) -> Weight:
        return self._parts[matrix.storage.data_ptr()][0][0].weight

    def read(self, matrix: Matrix, rows: slice) -> Tensor:
        """Float32. The rows belong to one expert."""
        values = torch.empty(rows.stop - rows.start, matrix.columns)
        for part in self._parts[matrix.storage.data_ptr()][rows.start // self.weight(matrix).expert_stride]:
            for run, first_row in part.runs(part.source):
                shared = range(max(first_row, rows.start), min(first_row + len(run), rows.stop))
                for strip in strips(shared, matrix.columns):
                    stored = part.stored.read(_moved(strip, run.start - first_row))
                    values[_moved(strip, -rows.start)] = stored
        return values


def _moved(rows: slice, distance: int) -> slice:
    return slice(rows.start + distance, rows.stop + distance)


class _StreamingOps(ReferenceBackend):
    def __init__(self, weights: FloatWeights) -> None:
        super().__init__(torch.get_num_threads(), c_int64())
        self._weights = weights

    def unpack(self, matrix: Matrix, rows: slice = slice(None)) -> Tensor:
        return self._weights.read(matrix, slice(*rows.indices(matrix.rows)[:2])).view(torch.uint8)

    def embed(
        self, count: Tensor, token_ids: Tensor, table: Matrix, out: Tensor, scale: float = 1, first: int = 0
    ) -> None:
        for row, token in enumerate((token_ids[:count] - first).tolist()):
            out[row] = self._weights.read(table, slice(token, token + 1))[0] * scale


def float_decoder(decoder: Decoder, ops: Ops, weights: FloatWeights) -> Decoder:
    """On the same buffers. `ops` computes all but the matmuls."""
    streaming = _StreamingOps(weights)

    def run(call: Call) -> None:
        if call.op not in ("embed", "linear", "experts"):
            return call.run(ops)
        matrices = {
            name: replace(operand, format=FORMATS["float32"], column_scales=None)
            for name, operand in call.operands.items()
            if isinstance(operand, Matrix)
        }
        Call(call.op, call.operands | matrices).run(streaming)

    return decoder.on(Recorder(run))
