"""Qwen1.5-32B on four 16 GB GPUs, with a step of 9,408 tokens, traced on tensors that hold no memory."""

import weakref
from ctypes import c_int64

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.plans import CASE_E, planned
from xpu_llm.backends.calls import Recorder
from xpu_llm.backends.gpu.candidates import candidates, last_resort
from xpu_llm.backends.gpu.compiled_ops import CompiledOps
from xpu_llm.backends.gpu.memory import GpuMemory
from xpu_llm.backends.selfcheck.trials import size_of
from xpu_llm.backends.triton import tiles
from xpu_llm.base.sizes import MIB, round_up
from xpu_llm.engine.sampler import Sampler
from xpu_llm.memory.buffer import Kind, Lifetime
from xpu_llm.models.decoder import Decoder
from xpu_llm.spec.shards import ModelShard


def fakes(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor)]


class WithoutDriver(TorchFunctionMode):
    """Some of torch's bindings ask for the driver before any op. For those, tensors pose as the CPU's."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.posing = torch.device(kind, 0), False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        names = (
            "__getitem__",
            "__setitem__",
            "__invert__",
            "copy_",
            "contiguous",
            "scaled_dot_product_attention",
        )
        on_gpu = [tensor for tensor in fakes(args, kwargs) if tensor.fake_device == self.device]
        if func.__name__ not in names or not on_gpu:
            return func(*args, **kwargs or {})
        self.posing = True
        for tensor in on_gpu:
            tensor.fake_device = torch.device("cpu")
        result = func(*args, **kwargs or {})
        for tensor in (*on_gpu, *fakes(result)):
            tensor.fake_device = self.device
        self.posing = False
        return result


class Allocator(TorchDispatchMode):
    """Sums the live allocations as torch's allocator rounds them."""

    def __init__(self, bindings):
        super().__init__()
        self.live, self.peak, self.largest, self._bindings = {}, 0, 0, bindings

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in fakes(result):
            storage = tensor.untyped_storage()
            if (
                self._bindings.posing or tensor.fake_device.type != "cpu"
            ) and storage._cdata not in self.live:
                assert tensor.dtype != torch.float64
                size = self.live[storage._cdata] = round_up(
                    storage.nbytes(), 2 * MIB if storage.nbytes() >= 10 * MIB else 512
                )
                weakref.finalize(storage, self.live.pop, storage._cdata)
                self.peak, self.largest = max(self.peak, sum(self.live.values())), max(self.largest, size)
        return result


def rank_calls(plan, tensors):
    """The fullest rank's. One call of each kind stands for all layers."""
    shard = ModelShard(plan.config.model, plan.precision, plan.limits.parallel, plan.fullest_shard.ranks[0])
    calls = []
    decoder = Decoder(shard, plan.limits, recorder := Recorder(calls.append), tensors)
    decoder.run_layers()
    Sampler(decoder, recorder).run_ops()
    return list({call.label: call for call in calls if not call.is_hosts}.values())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shapes"), [("xpu", tiles.INTEL_A_SERIES), ("cuda", tiles.NVIDIA)])
def test_the_largest_step_stays_in_the_plan_whichever_candidates_win(kind, shapes, monkeypatch):
    monkeypatch.setattr(CompiledOps, "launch", lambda self, launch: None)  # a kernel cannot allocate
    plan = planned("Qwen1.5-32B-Chat", f"{CASE_E} -tp 4 --backend triton")
    tokens, entries = plan.limits.max_num_batched_tokens, plan.tables[plan.fullest_shard]
    table = [
        b for e in entries if e.kind is not Kind.RESERVE and e.lifetime is Lifetime.RUN for b in e.each()
    ]
    step = {
        "batch.token_count": tokens,
        "batch.sequence_count": 1,
        "batch.query_starts": [0, tokens],
        "batch.positions": range(tokens),
        "head.count": 2,  # plain torch samples a row at a time
        "logprobs.top_logprobs": [20, 20],
    }
    sampling = {"temperature": 1, "top_k": 50, "top_p": 0.9, "history_length": tokens, "given_token": -1}
    step |= {f"sampling.{name}": [value] * 2 for name, value in sampling.items()}

    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        WithoutDriver(kind) as bindings,
        Allocator(bindings) as allocator,
    ):
        monkeypatch.setattr("xpu_llm.backends.gpu.memory.allocate_on_host", lambda *_: {})
        memory = GpuMemory(kind, c_int64())
        tensors = {name: memory.on_gpu(tensor) for name, tensor in memory.allocate(table).items()}
        for buffer in (buffer for buffer in table if buffer.flow):
            memory.view.pair(tensors[buffer.name], np.array(step.get(buffer.name, [1, 1])))
        held = allocator.peak
        found = candidates(kind, shapes, memory.view, tensors["zero_points"], c_int64())
        everyone = [*found, last_resort(memory.view)]
        used = set()
        for call in rank_calls(plan, tensors):
            for candidate in (
                c for c in everyone if c.supports(call, size_of(memory.view.bound(call.count)))
            ):
                call.run(candidate.ops)
                used.add(candidate.name)

    assert used == {candidate.name for candidate in everyone}
    reserves = plan.device.reserves
    planned_bytes = (
        plan.device.peak_bytes - plan.device.by_kind[Kind.RESERVE] + reserves["allocator rounding"]
    )
    print(
        f"held {held / MIB:.1f}, peak {allocator.peak / MIB:.1f}, planned {planned_bytes / MIB:.1f} MiB",
        reserves,
    )
    assert 0.999 * planned_bytes <= held <= planned_bytes
    assert (
        held < allocator.peak <= planned_bytes + reserves["op temporaries"] * 3 // 4
    )  # the rest is for segments
    assert allocator.largest <= plan.allocation_cap
