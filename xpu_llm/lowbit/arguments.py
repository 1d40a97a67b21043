"""Reads the API's arguments. Of ipex-llm's that have no counterpart here, none is ignored without a word."""

import warnings
from typing import Any

import torch

from xpu_llm.base.errors import InputError
from xpu_llm.quant.format_names import FLOAT_NAMES
from xpu_llm.spec.devices import GPU_KINDS

# With the value that asks for nothing, and what to do instead.
_REFUSED: dict[str, tuple[object, str]] = {
    "imatrix": (None, "No format here takes an importance matrix."),
    "imatrix_data": (None, "No format here takes an importance matrix."),
    "pipeline_parallel_stages": (1, "A model runs on one device."),
    "model_hub": ("huggingface", "Download the model first, and give its folder."),
    "quantization_config": (None, 'Name a format instead, as in load_in_low_bit="nf4".'),
    "load_in_8bit": (False, 'Use load_in_low_bit="sym_int8".'),
}
# The results are the same without these.
_IDLE: dict[str, tuple[object, str]] = {
    "speculative": (False, "Only from_pretrained takes it. generate(lookahead=...) drafts from the prompt."),
    "disk_embedding": (False, "cpu_embedding=True keeps the embedding off the GPU."),
    "embedding_qtype": (None, "An embedding shares a tied head's table, or stays in floats."),
    "lightweight_bmm": (False, ""),
    "enable_xetla": (False, ""),
    "disable_optimize_pre": (False, ""),
}


def take_unsupported(kwargs: dict[str, Any]) -> None:
    """Removes them from `kwargs`, and gives `replace_embedding` its newer name."""
    if kwargs.pop("replace_embedding", False):
        kwargs["cpu_embedding"] = True
    for name, (neutral, advice) in (_REFUSED | _IDLE).items():
        if (value := kwargs.pop(name, None)) is None or value == neutral:
            continue
        if name in _REFUSED:
            raise InputError(f"{name} is not supported. {advice}")
        warnings.warn(f"{name} is not supported, and has no effect. {advice}".strip(), stacklevel=3)


def read_dtype(value: object) -> torch.dtype | None:
    """None for the checkpoint's own."""
    if value is None or value == "auto":
        return None
    if (name := FLOAT_NAMES.get(str(value).removeprefix("torch."))) is None:
        raise InputError(f"torch_dtype must be 'auto', float32, bfloat16 or float16, not {value!r}.")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def read_device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map == "auto":
        device_map = next((kind for kind in GPU_KINDS if getattr(torch, kind).is_available()), None)
    try:
        device = torch.device("cpu" if device_map is None else device_map)
    except (RuntimeError, TypeError):
        raise InputError(f"device_map={device_map!r} is not supported. Name one device, or 'auto'.") from None
    if device.type in GPU_KINDS and not getattr(torch, device.type).is_available():
        raise InputError(f"torch sees no {device.type} device here. `xpu-llm doctor` says what is missing.")
    return device
