"""What replaces a linear layer, and an embedding that shares its table."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from xpu_llm.checkpoint.saved_file import COLUMN_SCALES_SUFFIX
from xpu_llm.lowbit.weight import LowBitWeight

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """torch.compile frees a tensor after its last use, even if a kernel has yet to be given its address."""
    return cast(_Function, torch.compiler.disable(function))


class _FloatView(Tensor):
    """Stands where a model expects `layer.weight`. Its shape, type and device cost nothing to read."""

    source: LowBitWeight
    transposed: bool

    def __new__(cls, source: LowBitWeight, transposed: bool) -> "_FloatView":
        shape = (source.columns, source.rows) if transposed else (source.rows, source.columns)
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=source.dtype, device=source.storage.device)
        view.source, view.transposed = source, transposed
        return view

    def _values(self) -> Tensor:
        return self.source.dequantize().T if self.transposed else self.source.dequantize()

    # Having one also keeps torch's fused transformer layers from bypassing the layer.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("A low-bit weight cannot be changed in place. Change the float model first.")
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)


class LowBitLayer(nn.Module):
    """In a state dict its `weight` is the format's canonical bytes, the same on every device.

    If their columns are reordered, `weight_order` has the input's column for each. A rotated format also
    has its `weight_column_scales`.
    """

    transposed = False

    def __init__(self, packed: LowBitWeight) -> None:
        super().__init__()
        self.packed = packed

    @property
    def weight(self) -> Tensor:
        return _FloatView(self.packed, self.transposed)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.packed.encoded()
        if self.packed.order is not None:
            destination[f"{prefix}weight_order"] = self.packed.order.to("cpu", copy=True)
        if (scales := self.packed.column_scales) is not None:
            destination[f"{prefix}weight{COLUMN_SCALES_SUFFIX}"] = scales[0].to("cpu", copy=True)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        *_, missing_keys, _, errors = rest
        packed, key = self.packed, f"{prefix}weight"
        order = state_dict.pop(f"{key}_order", None)
        scales = state_dict.pop(key + COLUMN_SCALES_SUFFIX, None)
        if (given := state_dict.pop(key, None)) is None:
            missing_keys.append(key)
        elif given.dtype == torch.uint8 and given.shape == (
            packed.rows,
            packed.format.row_bytes(packed.columns),
        ):
            if order is None and packed.order is not None:
                errors.append(f"{key} comes without {key}_order, and the layer is {packed.extra_repr()}.")
            elif order is not None and not self._takes_order(order):
                errors.append(f"{key}_order is not an order of this layer's {packed.columns} inputs.")
            elif getattr(scales, "shape", None) != ((packed.columns,) if packed.format.is_rotated else None):
                errors.append(f"{key}{COLUMN_SCALES_SUFFIX} does not suit a layer of {packed.extra_repr()}.")
            else:
                packed.fill(lambda rows: given[rows].cpu())
                if scales is not None:
                    packed.column_scales = scales[None].to(packed.storage.device, torch.float32, copy=True)
                packed.order = (
                    None if order is None else order.to(packed.storage.device, torch.int32, copy=True)
                )
        elif given.is_floating_point() and given.shape == self.weight.shape:
            packed.fill_from_floats((given.T if self.transposed else given).detach())
        else:
            errors.append(f"{key} is {given.dtype} {list(given.shape)}, and the layer {packed.extra_repr()}.")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _takes_order(self, order: Tensor) -> bool:
        return isinstance(self, LowBitLinear) and sorted(order.tolist()) == list(range(self.packed.columns))


class _Matmul(torch.autograd.Function):
    """Gives gradients to the input and the bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: LowBitWeight, bias: Tensor | None) -> Tensor:
        ctx.packed = packed
        # A copy, since the kernels may return a view, and autograd forbids changing that in place.
        return packed.linear(x, bias).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (gradient,), (for_x, _, for_bias) = gradients, ctx.needs_input_grad
        return (
            gradient @ ctx.packed.dequantize().to(gradient.dtype) if for_x else None,
            None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None,
        )


class LowBitLinear(LowBitLayer):
    bias: nn.Parameter | None

    def __init__(self, packed: LowBitWeight, bias: nn.Parameter | None, transposed: bool) -> None:
        """`transposed` is for GPT-2's Conv1D, whose `weight` is [in, out]."""
        super().__init__(packed)
        self.in_features, self.out_features, self.transposed = packed.columns, packed.rows, transposed
        self.register_parameter("bias", bias)

    @never_compiled
    def forward(self, input: Tensor) -> Tensor:
        packed, bias = self.packed, self.bias
        device = packed.storage.device
        if input.shape[-1] != packed.columns or input.device != device or not input.is_floating_point():
            raise RuntimeError(
                f"This layer takes floats [..., {packed.columns}] on {device}, "
                f"not {input.dtype} {list(input.shape)} on {input.device}."
            )
        if not input.numel():
            return input.new_empty(*input.shape[:-1], packed.rows)
        if not torch.is_grad_enabled():
            return packed.linear(input, bias)
        product: Tensor = _Matmul.apply(input, packed, bias)  # type: ignore[no-untyped-call]
        return product


class LowBitEmbedding(LowBitLayer):
    def __init__(self, packed: LowBitWeight, padding_idx: int | None) -> None:
        super().__init__(packed)
        self.num_embeddings, self.embedding_dim, self.padding_idx = packed.rows, packed.columns, padding_idx

    @never_compiled
    def forward(self, input: Tensor) -> Tensor:
        packed, shape = self.packed, (*input.shape, self.embedding_dim)
        if input.dtype not in (torch.int32, torch.int64) or input.device != packed.storage.device:
            raise RuntimeError(
                f"This embedding takes integers on {packed.storage.device}, "
                f"not {input.dtype} on {input.device}."
            )
        if not input.numel():
            return input.new_empty(shape, dtype=packed.dtype)
        rows = packed.matrix.rows
        for token in map(int, input.aminmax()):  # the kernels would skip it
            if not 0 <= token < rows:
                raise IndexError(f"Token id {token} is outside the vocabulary, 0 to {rows - 1}.")
        return packed.kernels.embed(input.flatten(), packed.matrix, packed.dtype).view(shape)
