"""Gives a converted model the methods that ipex-llm's models have."""

import os
from typing import Any

from xpu_llm.backends.interface import settle_vector_math
from xpu_llm.base.errors import InputError
from xpu_llm.lowbit import fitting, saving
from xpu_llm.lowbit.convert import head_of
from xpu_llm.lowbit.host_embedding import keep_embeddings_on_host
from xpu_llm.lowbit.layers import LowBitEmbedding, LowBitLayer
from xpu_llm.lowbit.mixins import mix_into
from xpu_llm.lowbit.native_layers import is_known_decoder
from xpu_llm.lowbit.weight import Conversion


class _Saving:
    def save_low_bit(
        self: Any, save_directory: str | os.PathLike[str], *, overwrite: bool = False, **unsupported: Any
    ) -> None:
        """Writes a folder that `load_low_bit`, `serve` and `plan` open, on any device.

        A folder that holds another model or tokenizer is refused, unless `overwrite` removes that.
        """
        if unsupported.get("safe_serialization"):
            del unsupported["safe_serialization"]
        if unsupported:
            raise InputError(
                f"save_low_bit writes one safetensors file, and does not take {', '.join(unsupported)}."
            )
        saving.save(self, save_directory, overwrite)

    def _apply(self: Any, fn: Conversion, recurse: bool = True) -> Any:
        fitting.check_move(self, fn)
        return super()._apply(fn, recurse)  # type: ignore[misc]


class _Pretrained:
    """transformers' methods that would not know what to do with low-bit layers."""

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        self.save_low_bit(*args, **kwargs)

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        count: int = super().num_parameters(only_trainable, exclude_embeddings)  # type: ignore[misc]
        layers = [] if only_trainable else [m for m in self.modules() if isinstance(m, LowBitLayer)]
        tables = {m.packed for m in layers if exclude_embeddings and isinstance(m, LowBitEmbedding)}
        return count + sum(weight.rows * weight.columns for weight in {m.packed for m in layers} - tables)

    def tie_weights(self: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(head_of(self), LowBitLayer):  # one that can share its table does already
            super().tie_weights(*args, **kwargs)  # type: ignore[misc]

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(head_of(self), LowBitLayer):
            raise InputError(
                'A low-bit head cannot be resized. Load with modules_to_not_convert=["lm_head"].'
            )
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]


def equip(model: Any, cpu_embedding: bool, native_layers: bool) -> Any:
    settle_vector_math()
    mix_into(model, _Saving)
    if (
        hasattr(model, "tie_weights")
        and hasattr(model, "save_pretrained")
        and any(isinstance(module, LowBitLayer) for module in model.modules())
    ):
        mix_into(model, _Pretrained)
    if hasattr(model, "_get_logits_processor"):  # it has transformers' generate, so that is imported
        from xpu_llm.lowbit.generation import Generating, NativeDecoder

        mix_into(model, Generating)
        if native_layers and is_known_decoder(decoder := model.base_model):
            mix_into(decoder, NativeDecoder)
    if cpu_embedding:
        keep_embeddings_on_host(model)
    return model
