"""What `embed` and `score` take, and their batches."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from xpu_llm.base.errors import InputError, UserError
from xpu_llm.checkpoint.float_tensors import Floats
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pooling.batch import Batch
from xpu_llm.ipc.messages import EngineOutput


@dataclass(kw_only=True)
class PoolingParams:
    """vLLM's fields. None leaves each to the model."""

    dimensions: int | None = None
    use_activation: bool | None = None  # normalizing a vector, or a score's activation
    normalize: bool | None = None  # its older name
    truncate_prompt_tokens: int | None = None


def request_fields(
    params: PoolingParams | None, truncate_prompt_tokens: int | None, tokenization: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Versions of vLLM ask for truncation in each of these three ways."""
    if not isinstance(params := params or PoolingParams(), PoolingParams):
        raise InputError(f"pooling_params must be one PoolingParams, not {params!r:.80}.")
    given = dict(tokenization or {})
    length = given.pop("max_length", -1)
    cuts = [truncate_prompt_tokens, given.pop("truncate_prompt_tokens", None), params.truncate_prompt_tokens]
    cuts.append(length if given.pop("truncation", False) else None)
    if given:
        raise InputError(f"tokenization_kwargs does not take {', '.join(given)}.")
    return asdict(params) | {"truncate_prompt_tokens": next((cut for cut in cuts if cut is not None), None)}


def text_or_tokens(given: Any) -> str | list[int]:
    if isinstance(given, Mapping) and set(given) in ({"prompt"}, {"prompt_token_ids"}):
        (given,) = given.values()
    try:
        return given if isinstance(given, str) else [operator.index(token) for token in given]
    except TypeError:
        raise InputError(
            f'it must be a string, token ids, or a dict with "prompt" or "prompt_token_ids", '
            f"not {given!r:.80}."
        ) from None


@dataclass(frozen=True)
class _Progress:
    advance: Callable[[], object]

    def ended(self, tokens: int, output: EngineOutput, submitted: float) -> None:
        self.advance()

    def aborted(self, count: int) -> None:
        pass


async def run_batch(batch: Batch, on_done: Callable[[], object]) -> Floats:
    try:
        return await batch.run(_Progress(on_done), refuses_if_full=False)
    except ApiError as error:
        raise UserError(str(error)) from None
