"""ipex-llm's figures for a call of `generate`."""

import pytest
import torch
import transformers

from tests.support.lowbit import IDS
from xpu_llm.transformers import AutoModelForCausalLM
from xpu_llm.utils import BenchmarkWrapper


@pytest.mark.parametrize(
    "settings", [{}, {"lookahead": 3}, {"num_beams": 2}, {"return_dict_in_generate": True}]
)
def test_the_model_and_the_wrapper_count_the_tokens_of_the_latest_call(llama, settings, capsys):
    model = AutoModelForCausalLM.from_pretrained(llama, load_in_4bit=True)
    wrapped, prompt = BenchmarkWrapper(model, do_print=True), IDS[:1].repeat(1, 2)
    plain = model.generate(prompt, max_new_tokens=9)
    assert model.n_token_generated == 9
    result = wrapped.generate(input_ids=prompt, max_new_tokens=6, **settings)
    if "num_beams" not in settings:
        assert torch.equal(getattr(result, "sequences", result), plain[:, :-3])
    assert wrapped.n_token_generated == 6
    assert min(model.first_token_time, wrapped.first_cost, wrapped.rest_cost_mean) > wrapped.encoder_time == 0
    assert "(5 tokens in all)" in capsys.readouterr().out
    assert torch.equal(wrapped(prompt).logits, model(prompt).logits)


def test_the_wrapper_takes_a_plain_model_with_an_encoder(capsys):
    config = transformers.T5Config(
        vocab_size=301, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
    )
    wrapped = BenchmarkWrapper(transformers.T5ForConditionalGeneration(config), do_print=True)
    wrapped.generate(IDS, min_new_tokens=4, max_new_tokens=4)
    assert min(wrapped.encoder_time, wrapped.first_cost) > 0
    assert "(3 tokens in all)" in capsys.readouterr().out
