"""ipex-llm's `speculative=True`: a float model gets a 4-bit copy of itself, which drafts its tokens."""

import warnings
from collections.abc import Callable
from typing import Any

from xpu_llm.base.errors import RefusedError
from xpu_llm.lowbit.convert import Recipe
from xpu_llm.quant.formats import FLOAT_DTYPES

# A round ends early where the copy is less sure than this: a wrong draft token wastes those after it.
_LEAST_CONFIDENCE = 0.4
_MOST_DRAFT_TOKENS = 8


def add_draft(model: Any, recipe: Recipe | None, load_copy: Callable[[], Any]) -> None:
    """Or warns why not. The model is as good without one."""
    from xpu_llm.lowbit.generation import NativeDecoder  # imports transformers' slow generate

    if recipe is None or recipe.format.name not in FLOAT_DTYPES:
        reason = 'without load_in_low_bit="bf16" or "fp16", since a 4-bit copy would be little faster.'
    elif not (isinstance(model.base_model, NativeDecoder) and model.can_generate()):
        reason = "on this model. It needs a Llama, Qwen2 or Mistral that generates, and optimize_model."
    elif model.device.type != "cpu":
        reason = "on a GPU."
    else:
        try:
            draft = load_copy()
        except RefusedError:
            reason = "here, since the 4-bit copy does not fit in memory."
        else:
            draft.generation_config.update(
                num_assistant_tokens=_MOST_DRAFT_TOKENS, assistant_confidence_threshold=_LEAST_CONFIDENCE
            )
            vars(model)["draft_model"] = draft  # not a submodule, so it is neither saved nor moved
            return
    warnings.warn(f"speculative has no effect {reason}", stacklevel=4)
