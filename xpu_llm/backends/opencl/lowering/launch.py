"""A kernel with its arguments, for steps of any count."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from xpu_llm.backends.opencl.source import Program, parameters
from xpu_llm.backends.opencl.traits import SCRATCH_ALIGNMENT_BYTES
from xpu_llm.base.sizes import round_up


class Span(NamedTuple):
    """A tensor's memory from some byte on."""

    tensor: Tensor
    offset_bytes: int
    dtype: torch.dtype = torch.uint8


Argument = Tensor | Span | float | None
Defines = Mapping[str, object]


@dataclass(frozen=True)
class Scaled:
    """(count * times + plus) // over, for a count that each step writes on the host."""

    count: Tensor | None
    times: int = 1
    plus: int = 0
    over: int = 1


@dataclass(frozen=True)
class Launch:
    program: Program
    arguments: dict[str, Argument]
    groups: tuple[Scaled, int, int]


def launch(
    file: str,
    kernel: str,
    groups: tuple[Scaled, int, int],
    items: int,
    defines: Defines,
    arguments: Mapping[str, Argument],
    lanes: int = 0,
) -> Launch:
    """`NAME_stride` defaults to the distance between the rows of NAME, and any other argument to zero."""
    known, words = parameters(file, kernel), {"ROUNDS": 1, "NEXT_GROUP": 0, **defines}
    complete: dict[str, Argument] = {}
    for _, type, name in known:
        rows = arguments.get(name.removesuffix("_stride")) if name.endswith("_stride") else None
        complete[name] = value = arguments.get(name, rows.stride(0) if isinstance(rows, Tensor) else None)
        if type == f"{name}_t":
            words[type] = type_name(value.dtype if isinstance(value, Tensor | Span) else torch.float32)
    assert arguments.keys() <= complete.keys(), arguments.keys() - complete.keys()
    texts = ((name, str(int(word) if isinstance(word, bool) else word)) for name, word in words.items())
    return Launch(Program(file, kernel, tuple(sorted(texts)), items, lanes), complete, groups)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "t_")


class Scratch:
    """Hands out a scratch buffer from its front."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.taken_bytes = 0

    def take(self, count: int, dtype: torch.dtype = torch.uint8) -> Span:
        span = Span(self.memory, self.taken_bytes, dtype)
        assert self.taken_bytes + count * dtype.itemsize <= self.memory.nbytes, "the plan lacks this scratch"
        self.taken_bytes += round_up(count * dtype.itemsize, SCRATCH_ALIGNMENT_BYTES)
        return span
