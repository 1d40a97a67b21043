"""For a model that does not generate: averages of a prompt's final hidden states, in place of tokens."""

from collections.abc import Mapping, Sequence

import numpy
from numpy.typing import NDArray

from xpu_llm.engine.row_inputs import RowInputs
from xpu_llm.engine.sampler import fill
from xpu_llm.ipc.messages import EngineOutput, Token
from xpu_llm.models.decoder import Decoder
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.step_plan import Row

_NOT_FINITE = (
    "The model produced hidden states that are NaN or infinite. If it runs in float16, "
    "that range may be too small for it: try --dtype bfloat16."
)


class Pooler:
    """It takes the sampler's place in a step."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._count, self._starts, self._ends, self._means = (
            decoder.tensors[f"pooling.{name}"] for name in ("count", "starts", "ends", "means")
        )

    def run_ops(self) -> None:
        context = self._decoder.context
        if not self._decoder.model.encoder:  # whose last layer ends with a norm
            self._decoder.norm_all()
        context.ops.pool_rows(self._count, self._starts, self._ends, context.hidden, self._means)

    def write(self, rows: Sequence[Row], inputs: Mapping[int, RowInputs]) -> None:
        starts, ends, first = [], [], 0
        for row in rows:
            if (own := inputs.get(row.request_id)) and own.pooled:
                starts.append(first + own.pooled.start - row.start)
                ends.append(first + own.pooled.stop - row.start)
            first += row.length
        for buffer, values in ((self._count, [len(starts)]), (self._starts, starts), (self._ends, ends)):
            fill(buffer, values)

    def read(self) -> list[Token]:
        return [Token(0, pooled=mean.tobytes()) for mean in self._means.numpy()[: int(self._count)]]


class PooledSums:
    """Joins the averages of a prompt that takes several steps."""

    def __init__(self) -> None:
        self._sums: dict[int, tuple[NDArray[numpy.float64], int]] = {}  # by request, with their positions

    def outputs(
        self,
        rows: Sequence[Row],
        inputs: Mapping[int, RowInputs],
        means: Sequence[Token],
        requests: Mapping[int, Request],
    ) -> list[EngineOutput]:
        outputs, next_means = [], iter(means)
        for row in rows:
            count = len(inputs[row.request_id].pooled)
            mean = numpy.frombuffer(next(next_means).pooled, numpy.float32) if count else numpy.zeros(1)
            earlier = self._sums.pop(row.request_id, None)
            if (request := requests.get(row.request_id)) is None:
                continue
            total, before = earlier if earlier and row.start else (0, 0)  # a preempted one starts anew
            total, count = total + count * mean.astype(numpy.float64), before + count
            if row.end < request.prompt_length:
                self._sums[row.request_id] = total, count
            elif numpy.isfinite(total).all():
                outputs.append(
                    EngineOutput(row.request_id, pooled=(total / count).astype(numpy.float32).tobytes())
                )
            else:
                outputs.append(EngineOutput(row.request_id, error=_NOT_FINITE))
        return outputs

    def drop(self, request_id: int) -> None:
        self._sums.pop(request_id, None)
