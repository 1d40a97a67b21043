"""The decoder's context as the CPU has it, with activations and scratch of its own."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.backends.offloading import OffloadingBackend
from xpu_llm.distributed.communicator import Communicator
from xpu_llm.memory.buffers.offloaded import CPU_PREFIX
from xpu_llm.models.context import ForwardContext


class Crossing:
    """Moves a step's rows between a buffer on the GPU and one on the CPU, which has them in float32."""

    def __init__(
        self, context: ForwardContext, gpu: OffloadingBackend, rows: Tensor, *beside: tuple[Tensor, Tensor]
    ) -> None:
        """What is `beside` comes to the host with them."""
        self._count, self._staged = context.count.numpy(), context.tensors[f"{CPU_PREFIX}staged"]
        self._download = gpu.row_copier(context.count, (rows, self._staged), *beside)
        self._upload = gpu.row_copier(context.count, (self._staged, rows))

    def to_cpu(self, target: Tensor) -> None:
        self._download()
        target[: self._count[0]].copy_(self._staged[: self._count[0]])

    def to_gpu(self, source: Tensor) -> None:
        self._staged[: self._count[0]].copy_(source[: self._count[0]])
        self._upload()


@dataclass(frozen=True, kw_only=True)
class CpuContext(ForwardContext):
    ops: Backend
    gpu_hidden: Tensor
    crossing: Crossing  # to and from that

    @classmethod
    def beside(cls, context: ForwardContext, gpu: OffloadingBackend, cpu: Backend) -> "CpuContext":
        tensors = dict(context.tensors)
        tensors |= {
            name.removeprefix(CPU_PREFIX): t for name, t in tensors.items() if name.startswith(CPU_PREFIX)
        }
        tensors |= {name.removesuffix(".cpu"): t for name, t in tensors.items() if name.endswith("_bias.cpu")}
        own = {
            "hidden": tensors["step.hidden"],
            "normed": tensors["step.normed"],
            "scratch": tensors["scratch"],
        }
        fields: dict[str, Any] = vars(context) | own | {"ops": cpu, "tensors": tensors}
        return cls(**fields, gpu_hidden=context.hidden, crossing=Crossing(context, gpu, context.hidden))

    def all_reduce(self, rows: Tensor) -> None:
        """By way of the GPU, since the ranks' collectives take only its memory."""
        if self.shard.parallel.tensor > 1:
            self.ops.between(lambda: self.crossing.to_gpu(rows))
            self.communicate(Communicator.all_reduce, self.count, self.gpu_hidden)
            self.ops.between(lambda: self.crossing.to_cpu(rows))
