"""Rounds a torch model's layers to rotated formats while the sample text runs through it.

Each layer is rounded when its input arrives, and computes in its new format. So no float is read twice.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xpu_llm.backends.cpu.rotated_rounding import RotatedRounding
from xpu_llm.backends.cpu.standalone import backend_on_torch_threads
from xpu_llm.base.errors import InputError
from xpu_llm.lowbit.weight import LowBitWeight
from xpu_llm.quant import rotation
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.rotation import InputSummary
from xpu_llm.quant.sample_text import SAMPLE_TOKENS, random_tokens, sample_text

_LEAST_DISTINCT_TOKENS = 32  # without its files, transformers builds a tokenizer that knows next to none
_NOTABLE_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class FloatMatrix:
    format: WeightFormat
    rows: int
    columns: int
    dtype: torch.dtype
    read: Callable[[slice], Tensor]


class _AtTheHead(Exception):
    """Ends the run, since the logits would take more memory than all else."""


def sample_tokens(model: Any, load_tokenizer: Callable[[], Any]) -> list[int]:
    """Empty for a model that does not read text."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return []
    config, tokens = model.config.get_text_config(), []
    with suppress(Exception):  # the library raises whatever its parsers and its hub do
        tokens = load_tokenizer()(sample_text(), verbose=False).input_ids
    tokens = [token for token in tokens if token < config.vocab_size]
    if len(set(tokens)) < _LEAST_DISTINCT_TOKENS:
        tokens = random_tokens(config.vocab_size)
    # Some encoders keep their first two positions for padding.
    return tokens[: min(SAMPLE_TOKENS, getattr(config, "max_position_embeddings", None) or SAMPLE_TOKENS) - 2]


def round_rotated(
    model: Any, head: nn.Module | None, matrices: Mapping[str, FloatMatrix], tokens: Sequence[int]
) -> dict[FloatMatrix, LowBitWeight]:
    """`matrices` is by the layer's name. The model is left as it was."""
    rounder = _Rounder()
    with ExitStack() as stack, suppress(_AtTheHead), torch.no_grad():
        for name, matrix in matrices.items() if tokens else ():
            layer = model.get_submodule(name)
            own = vars(layer).get("forward")
            stack.callback(_set_forward, layer, own)
            _set_forward(layer, partial(rounder.forward, name, layer, matrix, layer is head))
        if tokens:
            if head is not None and not any(model.get_submodule(name) is head for name in matrices):
                stack.callback(head.register_forward_pre_hook(_stop).remove)
            for module in model.modules():
                stack.callback(setattr, module, "training", module.training)
            ids = torch.tensor([tokens], device=model.device)
            others = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
            model.eval()(input_ids=ids, **others)
    unseen = {matrix: name for name, matrix in matrices.items() if matrix not in rounder.done}
    sizes = {matrix: matrix.rows * matrix.columns for matrix in matrices.values()}
    if (share := sum(map(sizes.__getitem__, unseen)) / sum(sizes.values())) > _NOTABLE_SHARE:
        warnings.warn(
            f"No text reaches {share:.0%} of the weights, such as {next(iter(unseen.values()))}. They are "
            "rounded without statistics, and then sym_int4 may lose less than rot4.",
            stacklevel=5,
        )
    for matrix in unseen:
        rounder.round(matrix, InputSummary.unknown(matrix.columns))
    return rounder.done


def _set_forward(layer: nn.Module, forward: Callable[..., Tensor] | None) -> None:
    vars(layer).pop("forward", None)
    if forward is not None:
        vars(layer)["forward"] = forward


def _stop(*_: object) -> None:
    raise _AtTheHead


class _Rounder:
    def __init__(self) -> None:
        self.done: dict[FloatMatrix, LowBitWeight] = {}
        self._cpu = backend_on_torch_threads()
        self._latest: tuple[Tensor, InputSummary] | None = None  # neighbours often share their input

    def forward(self, name: str, layer: Any, matrix: FloatMatrix, is_head: bool, input: Tensor) -> Tensor:
        if not input.numel():  # an expert that no token chose
            return input.new_empty(*input.shape[:-1], matrix.rows)
        if matrix not in self.done:
            self.round(matrix, self._summary(name, input))
        if is_head:
            raise _AtTheHead
        bias = None if layer.bias is None else layer.bias.cpu()
        return self.done[matrix].linear(input.cpu(), bias).to(input.device)

    def round(self, matrix: FloatMatrix, inputs: InputSummary) -> None:
        rounding = RotatedRounding(self._cpu, matrix.format, inputs)
        packed = LowBitWeight.empty(matrix.format, matrix.rows, matrix.columns, matrix.dtype)
        packed.column_scales = inputs.column_scales[None].clone()
        self.done[matrix] = packed.fill(lambda rows: rounding.quantize(matrix.read(rows)))

    def _summary(self, name: str, inputs: Tensor) -> InputSummary:
        if self._latest is None or self._latest[0] is not inputs:
            rows = inputs.reshape(-1, inputs.shape[-1]).to("cpu", torch.float32)
            if not rows.sum(0).isfinite().all():
                raise InputError(f"The inputs of {name} are NaN or infinite. The checkpoint may be damaged.")
            with rotation.one_thread():
                self._latest = inputs, rotation.summarize(rows)
        return self._latest[1]
