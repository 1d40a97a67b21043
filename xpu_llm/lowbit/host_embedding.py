"""cpu_embedding=True: embeddings stay in main memory, wherever the model goes."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from xpu_llm.lowbit.layers import LowBitEmbedding
from xpu_llm.lowbit.mixins import mix_into
from xpu_llm.lowbit.weight import Conversion, LowBitWeight, outcome


class _OnHost:
    """Takes ids to the host, and rows to the model's device."""

    model_place: tuple[torch.device, torch.dtype]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        on_host = (value.cpu() if isinstance(value, Tensor) else value for value in args)
        rows: Tensor = super().forward(*on_host, **kwargs)  # type: ignore[misc]
        return rows.to(self.model_place[0])

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        _, dtype = self.model_place = outcome(fn, *self.model_place)
        return super()._apply(lambda t: t.to(dtype) if t.is_floating_point() else t, recurse)  # type: ignore[misc]


def keep_embeddings_on_host(model: nn.Module) -> None:
    embeddings: list[Any] = [m for m in model.modules() if isinstance(m, nn.Embedding | LowBitEmbedding)]
    if not embeddings:
        warnings.warn("cpu_embedding has no effect: the model has no embedding.", stacklevel=4)
    for module in embeddings:
        module.model_place = module.weight.device, module.weight.dtype
        # Each gets a table object of its own, so that a tied head can leave. A buffer and not a
        # parameter, since transformers takes the first parameter's device for the model's.
        if isinstance(module, LowBitEmbedding):
            module.packed = LowBitWeight(module.packed.matrix, module.packed.dtype).cpu()
            module.packed.stays_on_host = True
        else:
            table = module.weight.data.cpu()
            del module.weight
            module.register_buffer("weight", table)
        mix_into(module, _OnHost)
