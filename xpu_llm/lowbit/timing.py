"""Times one call of `generate` by its forward passes, so that the call's arguments stay as they are."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Timing:
    """In seconds since the call began."""

    encoder: float = 0.0
    first_token: float = 0.0
    total: float = 0.0
    tokens: int = 0  # of the longest reply


def timed(
    model: Any, generate: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Timing]:
    timing, began, thread = Timing(), time.perf_counter(), threading.get_ident()
    has_encoder = getattr(model.config, "is_encoder_decoder", False)

    def elapsed() -> float:
        if (device := model.device).type in ("xpu", "cuda"):
            getattr(torch, device.type).synchronize(device)
        return time.perf_counter() - began

    def after_pass(module: Any, *_: object) -> None:
        if threading.get_ident() != thread:  # another thread's call
            return
        if module is not model:
            timing.encoder = timing.encoder or elapsed()
        else:
            timing.first_token = timing.first_token or elapsed()
            timing.tokens += 1

    with ExitStack() as hooks:
        for module in (model, model.get_encoder()) if has_encoder else (model,):
            hooks.enter_context(module.register_forward_hook(after_pass))
        result = generate(*args, **kwargs)
    timing.total = elapsed()
    # With drafts a pass gives several tokens.
    prompt = next(iter(args), kwargs.get("inputs", kwargs.get("input_ids")))
    sequences = getattr(result, "sequences", result)
    if not has_encoder and isinstance(prompt, torch.Tensor) and isinstance(sequences, torch.Tensor):
        timing.tokens = sequences.shape[-1] - prompt.shape[-1]
    return result, timing
