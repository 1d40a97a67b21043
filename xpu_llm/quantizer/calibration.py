"""Quantizes a loaded decoder's layers again, each matrix for the inputs that it gets on some text.

Matrices are replaced in the order in which they run, so each sees the errors of all before it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.torch_ops import activate_expert
from xpu_llm.base.errors import InputError
from xpu_llm.layers.moe import MoE
from xpu_llm.models.decoder import Decoder
from xpu_llm.quantizer.calibration_floats import FloatWeights
from xpu_llm.quantizer.calibration_sizes import rows_at_a_time
from xpu_llm.quantizer.error_feedback import ErrorFeedback, InputStatistics

# An expert with fewer tokens also gets those that came nearest to choosing it.
_LEAST_EXPERT_TOKENS = 512


class Calibration:
    """`hidden` has the embedded text as [sequence, token, width].

    The decoder's batch must hold one such sequence, and its backend must allow packing between steps.
    """

    def __init__(self, decoder: Decoder, backend: Backend, floats: FloatWeights, hidden: Tensor) -> None:
        self._decoder, self._backend, self._floats, self._hidden = decoder, backend, floats, hidden
        self._step_hidden = decoder.tensors["step.hidden"][: hidden.shape[1]]

    def run(self, on_progress: Callable[[float], None]) -> None:
        layers = len(self._decoder.model.layers)
        for index in range(layers):
            for share in self._calibrate_layer(index):
                on_progress((index + share) / layers)

    def _calibrate_layer(self, index: int) -> Iterator[float]:
        """Yields the share done. The ops before each matrix are run again, so no inputs are stored."""
        calls: list[Call] = []
        self._decoder.on(Recorder(calls.append)).run_layer(index)
        for place, call in enumerate(calls):
            if call.op == "experts":
                yield from ((place + share) / len(calls) for share in self._experts(calls[:place], call))
            elif call.op == "linear" and call.operands["weight"].format.group_size is not None:
                matrix, x = call.operands["weight"], call.operands["x"]
                inputs = (x[: len(sequence)] for sequence in self._after(calls[:place]))
                self._replace(matrix, range(matrix.rows), inputs)
                yield place / len(calls)
        for sequence in self._after(calls):
            sequence.copy_(self._step_hidden)
        yield 1

    def _after(self, calls: Sequence[Call]) -> Iterator[Tensor]:
        """Each sequence, while the decoder's buffers hold what the calls made of it."""

        def ops() -> None:
            for call in calls:
                call.run(self._backend)

        replay = self._backend.record(ops)
        for sequence in self._hidden:
            self._step_hidden.copy_(sequence)
            replay()
            yield sequence

    def _experts(self, before: Sequence[Call], call: Call) -> Iterator[float]:
        spec: MoE = call.operands["spec"]
        gate_up, down, length = call.operands["gate_up"], call.operands["down"], self._hidden.shape[1]
        inputs, scores = torch.empty_like(self._hidden), torch.empty(len(self._hidden), length, spec.count)
        for index, _ in enumerate(self._after(before)):
            inputs[index] = call.operands["x"][:length]
            scores[index] = call.operands["scores"][:length, : spec.count]
        inputs, scores = inputs.flatten(0, 1), scores.flatten(0, 1)
        margins = scores.sub_(scores.topk(spec.active).values[:, -1:])
        for expert in range(spec.count):
            wanted = max(_LEAST_EXPERT_TOKENS, int((margins[:, expert] >= 0).sum()))
            tokens = margins[:, expert].argsort(descending=True, stable=True)[:wanted].split(length)
            self._replace(gate_up, self._rows_of(expert, gate_up), (inputs[some] for some in tokens))
            activated = (self._activate(call, expert, inputs[some]) for some in tokens)
            self._replace(down, self._rows_of(expert, down), activated)
            yield (expert + 1) / spec.count

    def _rows_of(self, expert: int, matrix: Matrix) -> range:
        weight = self._floats.weight(matrix)
        return range(first := expert * weight.expert_stride, first + weight.rows)

    def _activate(self, call: Call, expert: int, x: Tensor) -> Tensor:
        """What one expert's down projection gets."""
        spec, gate_up = call.operands["spec"], call.operands["gate_up"]
        rows = (1 + spec.is_gated) * spec.width
        own = replace(gate_up, storage=gate_up.storage.view(spec.count, -1)[expert], rows=rows)
        if (bias := call.operands["gate_up_bias"]) is not None:
            bias = bias.view(spec.count, -1)[expert, :rows]
        count, projected = torch.tensor([len(x)], dtype=torch.int32), torch.empty(len(x), rows)
        self._backend.linear(count, x, own, bias, call.operands["scratch"], projected)
        return activate_expert(spec, call.operands["activation"], projected)

    def _replace(self, matrix: Matrix, rows: range, inputs: Iterator[Tensor]) -> None:
        statistics = InputStatistics(matrix.columns)
        for some in inputs:
            statistics.add(some)
        if not statistics.products.diagonal().isfinite().all():
            name = self._floats.weight(matrix).buffer_name
            raise InputError(f"The inputs of {name} are NaN or infinite. The checkpoint may be damaged.")
        quantizer = ErrorFeedback(matrix.format, statistics)
        del statistics
        step = rows_at_a_time(matrix.columns)
        for first in rows[::step]:
            weight = self._floats.read(matrix, slice(first, min(first + step, rows.stop)))
            self._backend.pack(matrix, first, quantizer.quantize(weight))
