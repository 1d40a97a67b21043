"""`speculative=True`, against transformers on the same float weights."""

import copy

import pytest
import torch
import transformers

from tests.support.checkpoints import write_checkpoint
from tests.support.lowbit import IDS
from xpu_llm.lowbit import fitting
from xpu_llm.lowbit.layers import LowBitLinear
from xpu_llm.transformers import AutoModelForCausalLM


def load(folder, **arguments):
    return AutoModelForCausalLM.from_pretrained(
        folder, **{"load_in_low_bit": "float32", "speculative": True} | arguments
    )


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("mistral", {"sliding_window": 11})])
def test_fewer_steps_for_the_same_tokens_and_cache(tmp_path, monkeypatch, family, config):
    write_checkpoint(tmp_path, family, eos_token_id=None, pad_token_id=0, **config)
    (model, _), floats = load(tmp_path, output_loading_info=True), theirs(tmp_path)
    calls, forward = [], LowBitLinear.forward
    monkeypatch.setattr(LowBitLinear, "forward", lambda self, x: calls.append(self) or forward(self, x))
    ours = model.generate(IDS[:1], max_new_tokens=40, return_dict_in_generate=True)
    assert set(calls) == {model.lm_head, model.draft_model.lm_head}
    assert calls.count(model.lm_head) < 35
    going_on = floats.generate(ours.sequences, past_key_values=ours.past_key_values, max_new_tokens=4)
    assert torch.equal(going_on, floats.generate(IDS[:1], max_new_tokens=44))


def test_a_bad_copy_changes_nothing(llama):
    model = load(llama)
    model.draft_model.model.norm.weight.data.neg_()
    settings = {"max_new_tokens": 12, "repetition_penalty": 1.3}
    expected = theirs(llama).generate(IDS[:1], **settings)
    assert torch.equal(model.generate(IDS[:1], **settings), expected)
    assert torch.equal(model.generate(IDS[:1], do_sample=True, top_k=1, **settings), expected)


@pytest.mark.parametrize(
    ("ids", "arguments", "named"),
    [
        (IDS, {}, "a batch"),
        (IDS[:1], {"num_beams": 2}, "beams"),
        (IDS[:1], {"stopping_criteria": [transformers.MaxTimeCriteria(1e6)]}, "stopping_criteria"),
        (IDS[:1], {"cache_implementation": "static"}, "cache_implementation"),
    ],
)
def test_a_call_that_cannot_guess_goes_without(llama, ids, arguments, named):
    with pytest.warns(UserWarning, match=f"speculative has no effect with {named}"):
        result = load(llama).generate(ids, max_new_tokens=4, **arguments)
    assert torch.equal(result, theirs(llama).generate(ids, max_new_tokens=4, **arguments))


def test_the_copy_is_no_part_of_the_weights(llama, tmp_path):
    model = load(llama)
    assert model.state_dict().keys() == load(llama, speculative=False).state_dict().keys()
    assert copy.deepcopy(model).draft_model is not None
    model.save_low_bit(tmp_path)
    with pytest.warns(UserWarning, match="speculative has no effect on a saved model"):
        assert load(tmp_path).draft_model is None


def test_a_copy_that_does_not_fit_is_left_out(llama, monkeypatch):
    rooms = iter([1 << 40])
    monkeypatch.setattr(fitting, "available_memory_bytes", lambda: next(rooms, 1))
    with pytest.warns(UserWarning, match="does not fit"):
        assert load(llama).draft_model is None
