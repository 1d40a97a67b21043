"""A step allocates nothing beyond the table: not in torch, and not in the native code or numpy."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from xpu_llm.base.sampling import Sampling
from xpu_llm.ipc.messages import EngineRequest

# The step's Python objects: its plan and its outputs. The table has them under "open requests".
PYTHON_OBJECT_BYTES = 512 << 10


class NewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def storages(values):
            return {
                v.untyped_storage().data_ptr() for v in tree_leaves(values) if isinstance(v, torch.Tensor)
            }

        result = op(*args, **kwargs or {})
        if storages(result) - storages((args, kwargs)):
            self.ops.add(str(op))
        return result


def full_step(engine, tokens):
    sampling = Sampling(temperature=1.0, top_p=0.9, top_k=40, repetition_penalty=1.1)
    prompts = [list(range(1000 * n, 1000 * n + tokens)) for n in range(8)]
    request = EngineRequest((), 2, sampling, frozenset([2]), top_logprobs=2, logit_bias={5: 1}, min_tokens=1)
    run_requests(engine, [replace(request, prompt=p, scores_prompt=n == 0) for n, p in enumerate(prompts)])


def growth_of_the_process(action):
    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed before would hide a new allocation
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS") - status("RssFile")
    action()
    return status("VmHWM") - status("RssFile") - before


def unlisted(engine):
    with NewTensors() as seen:
        full_step(engine, 2)
    return seen.ops, growth_of_the_process(lambda: full_step(engine, 64))


@pytest.mark.parametrize("format", ["sym_int4", "bfloat16"])
def test_the_native_backend_allocates_nothing(small_model, format):
    ops, growth = unlisted(make_engine(small_model, format, max_num_batched_tokens=512))
    assert ops == set()
    assert growth < PYTHON_OBJECT_BYTES


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_moe"])
def test_nor_does_it_for_windows_experts_and_states(tmp_path, name):
    write_model(tmp_path, name, vocab_size=8192)
    ops, growth = unlisted(make_engine(tmp_path, "sym_int4", max_num_batched_tokens=512))
    assert ops == set()
    assert growth < PYTHON_OBJECT_BYTES


@pytest.mark.slow
def test_both_checks_catch_a_backend_that_does_allocate(small_model):
    ops, growth = unlisted(make_engine(small_model, "bfloat16", "reference", max_num_batched_tokens=512))
    assert "aten.mm.default" in ops
    assert growth > PYTHON_OBJECT_BYTES
