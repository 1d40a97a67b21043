"""Ops as data, for a backend that decides later how to run them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from xpu_llm.backends.ops import OP_NAMES, BufferSet, Matrix, Ops
from xpu_llm.backends.torch_ops import TorchOps
from xpu_llm.layers.kind import LayerKind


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
                case LayerKind():
                    words.append(value.label)
                case str():
                    words.append(value)
        words += [_name(operands["cache"])] if "cache" in operands else []
        if self.op in ("norm", "scale") and len(operands["weight"]) < data.shape[1]:
            words.append(f"by {len(operands['weight'])}")
        if self.op == "add_low_rank":
            words += "by", "x".join(map(str, operands["up"].shape[1:])), _name(operands["up"])
        if self.op in ("gather_rows", "pool_rows") and operands["out"].dtype != data.dtype:
            words.append(f"to {_name(operands['out'])}")
        words += [f"from {operands['first']}"] if operands.get("first") else []
        words += ["by one"] if "gate" in operands and operands["gate"].shape[1] == 1 else []
        words += ["into columns"] if self.op == "linear" and not operands["out"].is_contiguous() else []
        words += ["bias"] if operands.get("bias") is not None else []
        return " ".join([*words, "added"] if operands.get("accumulate") else words)

    @property
    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self.with_tensors(note)
        return found

    def with_tensors(self, convert: Callable[[Tensor], Tensor]) -> "Call":
        def converted(value: Any) -> Any:
            if isinstance(value, BufferSet):
                return replace(value, **{name: converted(tensor) for name, tensor in vars(value).items()})
            if isinstance(value, Matrix):
                return replace(
                    value, storage=convert(value.storage), column_scales=converted(value.column_scales)
                )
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


class Recorder(TorchOps):
    """Hands each op to `receive` instead of computing it."""

    def __init__(self, receive: Callable[[Call], None]) -> None:
        self._receive = receive

    def receive(self, call: Call) -> None:
        self._receive(call)


for _op in (*OP_NAMES, "between"):
    setattr(Recorder, _op, _passed_on(_op))
