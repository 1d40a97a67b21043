"""Chooses one of the adapters with which an `LLM` was started."""

from collections.abc import Sequence
from dataclasses import dataclass

from xpu_llm.base.errors import InputError


@dataclass(frozen=True)
class LoRARequest:
    """The name decides. An adapter is in the memory plan, so none is loaded from the path later."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str = ""


def adapter_name(request: object, names: Sequence[str | None]) -> str | None:
    """As a request's `model`."""
    if request is None:
        return None
    if not isinstance(request, LoRARequest):
        raise InputError(f"lora_request must be a LoRARequest, not {request!r:.80}.")
    if request.lora_name not in names:
        entry, listed = f"{request.lora_name}={request.lora_path or 'PATH'}", ", ".join(filter(None, names))
        raise InputError(
            f"This LLM has no adapter {request.lora_name!r} (it has {listed or 'none'}). Memory is planned "
            f"at the start, so list it there: LLM(..., enable_lora=True, lora_modules=[{entry!r}])."
        )
    return request.lora_name
