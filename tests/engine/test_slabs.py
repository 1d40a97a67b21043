"""Where a GPU caps an allocation, matrices are cut into slabs. Replies and saved models stay the same."""

import pytest
import torch

from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import write_model
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.run import ParallelConfig
from xpu_llm.checkpoint.file_names import WEIGHTS_FILE
from xpu_llm.ipc.messages import EngineRequest

EVERY_TOKEN = EngineRequest([*range(300, -1, -1)], 6, top_logprobs=0, scores_prompt=True)
FINEST = {"max_allocation_bytes": 1}  # the fewest rows that a slab can have, or one expert


def assert_same_reply(cut, whole):
    (ours,), (expected,) = run_requests(cut, [EVERY_TOKEN]), run_requests(whole, [EVERY_TOKEN])
    assert ids(ours.generated) == ids(expected.generated)
    assert [t.logprob for t in ours.scored] == pytest.approx([t.logprob for t in expected.scored], abs=1e-3)


@pytest.mark.parametrize("name", ["llama with biases", "gemma2", "qwen2_moe", "qwen3_next"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_slabs_give_the_same_reply(tmp_path, name, backend):
    write_model(tmp_path, name)
    cut = make_engine(tmp_path, backend=backend, **FINEST)
    slabs = cut._runner.decoder.slabs
    assert all(len(slabs[key]) > 1 for key in slabs if key.endswith(("embedding", "qkv", "gate_up")))
    assert_same_reply(cut, make_engine(tmp_path, backend=backend))


def test_slabs_of_several_experts_stay_under_the_cap(tmp_path):
    write_model(tmp_path, "qwen3_moe")
    whole = make_engine(tmp_path)
    ((_, experts, *_),) = whole._runner.decoder.slabs["layers.1.experts_gate_up"]
    cut = make_engine(tmp_path, max_allocation_bytes=(cap := experts.storage.nbytes - 1))
    slabs = cut._runner.decoder.slabs
    assert len(slabs["layers.1.experts_gate_up"]) == len(slabs["layers.1.experts_down"]) == 2
    assert max(slab.matrix.storage.nbytes for each in slabs.values() for slab in each) <= cap
    assert_same_reply(cut, whole)


def test_ranks_cut_their_own_parts(tmp_path):
    write_model(tmp_path, "qwen2_moe")
    assert_same_reply(make_split_engine(tmp_path, ParallelConfig(tensor=2), **FINEST), make_engine(tmp_path))


def test_a_model_saved_from_slabs_has_the_same_bytes(tmp_path):
    write_model(source := tmp_path / "source", "mixtral", dtype=torch.bfloat16)
    make_engine(source, "sym_int4", save_path=tmp_path / "whole")
    make_engine(source, "sym_int4", save_path=tmp_path / "cut", **FINEST)
    assert (tmp_path / "cut" / WEIGHTS_FILE).read_bytes() == (tmp_path / "whole" / WEIGHTS_FILE).read_bytes()
