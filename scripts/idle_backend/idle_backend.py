"""Computes nothing, and prints the processor time that passes between steps with every place taken."""

import time
from collections.abc import Callable, Sequence

import numpy
from torch import Tensor

from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.memory.buffer import Buffer

_STEPS_PER_LINE = 64  # several blocks' worth, so that taking and hashing blocks counts


class IdleBackend(CpuBackend):
    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        tensors = super().allocate(buffers)
        if "head.tokens" in tensors:
            self._tokens, self._count = tensors["head.tokens"].numpy(), tensors["batch.token_count"].numpy()
            self._tokens[:] = 1000 + numpy.arange(len(self._tokens))
            self._times: list[float] = []
        return tensors

    def record(self, ops: Callable[[], None]) -> Callable[[], None]:
        return self._step

    def _step(self) -> None:
        self.progress.value += 1
        if self._count[0] != len(self._tokens):
            self._times.clear()
            return
        self._times.append(time.process_time())
        if len(self._times) > _STEPS_PER_LINE:
            print(f"step seconds {(self._times[-1] - self._times[0]) / _STEPS_PER_LINE}", flush=True)
            del self._times[:-1]
