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
from xpu_llm.engine.batch_writer import write_sequence
from xpu_llm.layers.moe import MoE
from xpu_llm.layers.weight import layer_buffer_name
from xpu_llm.models.decoder import Decoder
from xpu_llm.quantizer.calibration_floats import FloatWeights
from xpu_llm.quantizer.calibration_sizes import rows_at_a_time
from xpu_llm.quantizer.error_feedback import ErrorFeedback, InputStatistics

# An expert with fewer tokens also gets those that came nearest to choosing it.
_LEAST_EXPERT_TOKENS = 512


class Calibration:
    """The sequences have one length, and the decoder's backend must allow packing between steps."""

    def __init__(
        self,
        decoder: Decoder,
        backend: Backend,
        floats: FloatWeights,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
    ) -> None:
        """The model runs on the host. `device` sums the inputs' products and chooses the codes."""
        self._decoder, self._backend, self._floats, self._device = decoder, backend, floats, device
        self._sequences, self._step_hidden = sequences, decoder.tensors["step.hidden"][: len(sequences[0])]
        self._hidden = torch.empty(len(sequences), *self._step_hidden.shape)
        for tokens, hidden in zip(sequences, self._hidden, strict=True):
            self._embed(tokens)
            hidden.copy_(self._step_hidden)
        # Each cache that later layers read, with its content for each sequence.
        self._shared: list[tuple[Tensor, list[Tensor]]] = []

    def _embed(self, tokens: Sequence[int]) -> None:
        write_sequence(self._decoder, tokens)
        self._decoder.embed_batch()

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
        is_shared, contents = index in self._decoder.model.shared_caches, []
        cache = self._decoder.tensors[layer_buffer_name(index, "kv_cache")] if is_shared else None
        for sequence in self._after(calls):
            sequence.copy_(self._step_hidden)
            contents += [] if cache is None else [cache.clone()]
        self._shared += [] if cache is None else [(cache, contents)]
        yield 1

    def _after(self, calls: Sequence[Call]) -> Iterator[Tensor]:
        """Each sequence, while the decoder's buffers hold what the calls made of it."""

        def ops() -> None:
            for call in calls:
                call.run(self._backend)

        replay = self._backend.record(ops)
        for index, sequence in enumerate(self._hidden):
            if self._decoder.model.per_layer_input:
                self._embed(self._sequences[index])
            for cache, contents in self._shared:
                cache.copy_(contents[index])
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
        """A rotated format keeps its column scales."""
        device = self._device
        statistics = InputStatistics(matrix.columns, device)
        for some in inputs:
            statistics.add(some.to(device))
        if not statistics.is_finite:
            name = self._floats.weight(matrix).buffer_name
            raise InputError(f"The inputs of {name} are NaN or infinite. The checkpoint may be damaged.")
        scales = matrix.scaled(torch.ones(matrix.columns, device=device), slice(rows.start, rows.stop))
        quantizer = ErrorFeedback(matrix.format, statistics, scales)
        del statistics
        step = rows_at_a_time(matrix.columns)
        for first in rows[::step]:
            weight = self._floats.read(matrix, slice(first, min(first + step, rows.stop)))
            self._backend.pack(matrix, first, quantizer.quantize(weight.to(device)))
