"""LoRA's two products, with the first one's result in the scratch."""

from collections.abc import Iterator

import torch

from xpu_llm.backends.calls import Call
from xpu_llm.backends.opencl.lowering.launch import Launch, Scaled, Scratch, launch
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.base.sizes import ceil_div

_ITEMS = 128
_TILE_RANKS = 4
_TILE_TOKENS = 4
_MOST_LONE_TOKENS = 32  # so few are mostly of different requests, and would not fill the GPU in tiles


def add_low_rank(call: Call, step: Step) -> Iterator[Launch]:
    x, down, up, out = (call.operands[name] for name in ("x", "down", "up", "out"))
    tokens, most_rank = 1 if step.size.least <= _MOST_LONE_TOKENS else _TILE_TOKENS, down.shape[1]
    low = Scratch(call.operands["scratch"]).take(step.most_rows * most_rank, torch.float32)
    shared = {name: call.operands[name] for name in ("count", "adapters", "ranks")}
    shared |= {"low": low, "most_rank": most_rank}
    tiles, defines = Scaled(call.count, 1, tokens - 1, tokens), {"TOKENS": tokens, "RANKS": _TILE_RANKS}

    groups = tiles, ceil_div(most_rank, _TILE_RANKS), 1
    arguments = shared | {"x": x, "down": down, "columns": x.shape[1]}
    yield launch("low_rank.cl", "project_down", groups, _ITEMS, defines, arguments)
    groups = tiles, ceil_div(out.shape[1], _ITEMS), 1
    arguments = shared | {"up": up, "columns": out.shape[1], "out": out}
    yield launch("low_rank.cl", "project_up", groups, _ITEMS, defines, arguments)
