"""The activation functions in torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from xpu_llm.layers.kind import Activation

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}
