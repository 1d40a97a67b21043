"""Ops as data, for a backend that decides later how to run them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from xpu_llm.backends.interface import BufferSet, Matrix, Ops
from xpu_llm.spec.model import Attention, GatedDeltaNet, MoE


@dataclass(frozen=True, eq=False)
class Call:
    op: str
    operands: dict[str, Any]

    def run(self, ops: Ops) -> None:
        getattr(ops, self.op)(**self.operands)

    @property
    def is_hosts(self) -> bool:
        """Then it has no count, capacity or label."""
        return self.op == "between"

    @cached_property
    def count(self) -> Tensor:
        """The buffer that says how many rows there are."""
        batch = self.operands.get("batch")
        count: Tensor = self.operands["count"] if batch is None else batch.token_count
        return count

    @cached_property
    def capacity(self) -> int:
        """The most rows that there can be."""
        return len(next(self.operands[name] for name in ("out", "qkv", "logits") if name in self.operands))

    @cached_property
    def label(self) -> str:
        """The same for calls that differ only in which buffers they use, as those of two layers do."""
        operands = self.operands
        data = next(operands[name] for name in ("x", "qkv", "logits", "out") if name in operands)
        words = [self.op, str(data.shape[1]), _name(data)]
        for value in operands.values():
            match value:
                case Matrix():
                    words.append(f"{value.rows}x{value.columns} {value.format.name}")
                case Attention():
                    words.append(
                        f"{value.query_heads}/{value.kv_heads}x{value.head_dim} {_name(operands['cache'])}"
                    )
                    words += [f"window {value.window}"] if value.window else []
                case GatedDeltaNet():
                    words.append(f"{value.value_heads}/{value.key_heads}x{value.key_dim}x{value.value_dim}")
                case MoE():
                    words.append(f"{value.active} of {value.count}")
                    words += [f"from {value.first_held}"] if value.first_held else []
                case str():
                    words.append(value)
        if self.op == "norm" and len(operands["weight"]) < data.shape[1]:
            words.append(f"by {len(operands['weight'])}")
        words += [f"from {operands['first']}"] if operands.get("first") else []
        words += ["by one"] if "gate" in operands and operands["gate"].shape[1] == 1 else []
        words += ["into columns"] if self.op == "linear" and not operands["out"].is_contiguous() else []
        words += ["bias"] if operands.get("bias") is not None else []
        return " ".join([*words, "added"] if operands.get("accumulate") else words)

    def with_tensors(self, convert: Callable[[Tensor], Tensor]) -> "Call":
        def converted(value: Any) -> Any:
            if isinstance(value, BufferSet):
                return replace(value, **{name: convert(tensor) for name, tensor in vars(value).items()})
            if isinstance(value, Matrix):
                return replace(value, storage=convert(value.storage))
            return convert(value) if isinstance(value, Tensor) else value

        return Call(self.op, {name: converted(value) for name, value in self.operands.items()})


def _name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _passed_on(op: str) -> Any:
    signature = inspect.signature(getattr(Ops, op))

    def method(self: "Recorder", *values: Any, **named: Any) -> None:
        bound = signature.bind(self, *values, **named)
        bound.apply_defaults()
        self.receive(Call(op, dict(list(bound.arguments.items())[1:])))

    return method


class Recorder(Ops):
    """Hands each op to `receive` instead of computing it."""

    def __init__(self, receive: Callable[[Call], None]) -> None:
        self.receive = receive

    between = _passed_on("between")
    embed = _passed_on("embed")
    gather_rows = _passed_on("gather_rows")
    gather_columns = _passed_on("gather_columns")
    norm = _passed_on("norm")
    linear = _passed_on("linear")
    gated_activation = _passed_on("gated_activation")
    soft_cap = _passed_on("soft_cap")
    experts = _passed_on("experts")
    rope_store = _passed_on("rope_store")
    attention = _passed_on("attention")
    convolve = _passed_on("convolve")
    delta_rule = _passed_on("delta_rule")
    sample = _passed_on("sample")
    log_probabilities = _passed_on("log_probabilities")
