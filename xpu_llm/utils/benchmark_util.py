"""ipex-llm's wrapper that times `generate`."""

from typing import Any

import torch

from xpu_llm.base.sizes import GIB
from xpu_llm.lowbit.timing import timed


class BenchmarkWrapper:
    """Stands for any of transformers' models. Each `generate` leaves its figures here, in seconds and GiB."""

    def __init__(self, model: Any, do_print: bool = False, verbose: bool = False) -> None:
        self.model, self.do_print, self.verbose = model, do_print, verbose
        self.encoder_time = self.first_cost = self.rest_cost_mean = self.peak_memory = 0.0

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # as while it is copied
            raise AttributeError(name)
        return getattr(self.model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        result, timing = timed(self.model, self.model.generate, args, kwargs)
        rest = max(0, timing.tokens - 1)
        self.encoder_time, self.first_cost = timing.encoder, timing.first_token - timing.encoder
        self.rest_cost_mean = (timing.total - timing.first_token) / rest if rest else 0.0
        if (device := self.model.device).type in ("xpu", "cuda"):
            self.peak_memory = getattr(torch, device.type).max_memory_reserved(device) / GIB
        if self.do_print:
            self._print(rest)
        return result

    def _print(self, rest: int) -> None:
        """In the lines that scripts for ipex-llm search for."""
        lines = [f"Encoder cost {self.encoder_time:.4f} s"] if self.encoder_time else []
        lines.append(f"First token cost {self.first_cost:.4f} s")
        if rest:
            lines.append(f"Rest tokens cost average {self.rest_cost_mean:.4f} s ({rest} tokens in all)")
        if self.verbose and self.peak_memory:
            lines.append(f"Peak memory {self.peak_memory:.2f} GiB")
        print(*(f"========={line}=========" for line in lines), sep="\n")
