"""Compares a chain of fused calls with the same calls one by one, which have passed their own trials."""

from ctypes import c_int64

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.backends.opencl.lowering.fusion import Chain
from xpu_llm.backends.selfcheck.attention_trial import CachedText, longest_context
from xpu_llm.backends.selfcheck.trials import Pair, Pairs, Run, Size, Trial

_MOST_ROWS = 130  # more than a work-group has
# What a chain adds to must be small, or it would hide the sum. Later ones replace earlier ones.
_DEVIATIONS = {"out": 1e-3, "x": 0.05, "qkv": 1}


class ChainTrial(Trial):
    call: Chain

    def __init__(self, backend: Backend, chain: Chain, size: Size) -> None:
        super().__init__(backend.unpack, c_int64(), chain, size, {})
        self._on_cache = {call.op: call for call in chain.calls if "cache" in call.operands}
        self._context = longest_context(**self._on_cache) if self._on_cache else _MOST_ROWS
        self.rows = min(self.rows, _MOST_ROWS, self._context)

    def _pairs(self, run: Run, run_trusted: Run) -> Pairs:
        if self._on_cache:
            step = [range(self._context - self.rows, self._context)]
            CachedText(**self._on_cache, context=self._context).write_step(step)
        return [Pair(*both) for both in zip(self._results(run), self._results(run_trusted), strict=True)]

    def _results(self, run: Run) -> list[Tensor]:
        self._random.manual_seed(0)
        for name, deviation in _DEVIATIONS.items():
            for call in self.call.calls:
                if name in call.operands:
                    self._fill(call.operands[name], deviation)
        run(self.call)
        return [self._probed(call.operands["out"]) for call in self.call.calls if "out" in call.operands]
