"""The real model in float32, from the HTTP request to the text, against transformers."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, RepetitionPenaltyLogitsProcessor

from tests.support import PROSE
from tests.support.checkpoints import edit_json, linked_copy
from tests.support.servers import serving

CHATS = [
    [{"role": "user", "content": "Explain in 3 steps how to boil an egg. 🙂"}],
    [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": PROSE * 4},
        {"role": "assistant", "content": "I have read it."},
        {"role": "user", "content": "What did the keeper grow in 1905?"},
    ],
]


@pytest.fixture(scope="module")
def folder(small_model, tmp_path_factory):
    folder = linked_copy(small_model, tmp_path_factory.mktemp("model"))
    edit_json(
        folder / "generation_config.json", do_sample=False, repetition_penalty=1.3, eos_token_id=[2, 30]
    )
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(
        folder, "--dtype", "float32", "--max-model-len", 1024, "--served-model-name", "smol"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("messages", CHATS, ids=["short", "long"])
@pytest.mark.parametrize("overrides", [{}, {"repetition_penalty": 1.0}], ids=["model's defaults", "plain"])
def test_greedy_chat(server, model, folder, messages, overrides):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    theirs = model.generate(
        **prompt, max_new_tokens=40, output_logits=True, return_dict_in_generate=True, **overrides
    )
    tokens = theirs.sequences[0, prompt["input_ids"].shape[1] :]
    ours = server.client.chat.completions.create(
        model="smol",
        messages=messages,
        max_tokens=40,
        logprobs=True,
        extra_body={"return_token_ids": True, **overrides},
    ).choices[0]
    assert ours.prompt_token_ids == prompt["input_ids"][0].tolist()
    assert ours.token_ids == tokens.tolist()
    assert ours.message.content == tokenizer.decode([token for token in tokens if token not in (2, 30)])
    expected = torch.cat(theirs.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    assert_close(
        torch.tensor([entry.logprob for entry in ours.logprobs.content]), expected, atol=1e-3, rtol=0
    )


def test_repeat_last_n_limits_what_the_penalties_see(server, model, folder):
    prompt = AutoTokenizer.from_pretrained(folder)("one two three four " * 3, return_tensors="pt").input_ids
    length, replies = prompt.shape[1], set()
    for last_n in (0, 3, 16, 1000):

        def penalize(tokens, logits, last_n=last_n):
            first = max(0, tokens.shape[1] - last_n)
            logits = RepetitionPenaltyLogitsProcessor(1.6)(tokens[:, first:], logits)
            return logits - tokens[0, max(first, length) :].bincount(minlength=logits.shape[1])

        theirs = model.generate(
            prompt, max_new_tokens=20, min_new_tokens=20, repetition_penalty=1.0, logits_processor=[penalize]
        )
        fields = {"repeat_last_n": last_n, "repeat_penalty": 1.6, "min_tokens": 20, "return_token_ids": True}
        ours = server.client.completions.create(
            model="smol", prompt=prompt[0].tolist(), max_tokens=20, frequency_penalty=1, extra_body=fields
        ).choices[0]
        assert ours.token_ids == theirs[0, length:].tolist()
        replies.add(ours.text)
    assert len(replies) > 2


def test_scoring_a_prompt_longer_than_a_step(server, model, folder):
    tokens = AutoTokenizer.from_pretrained(folder)(PROSE * 8, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]
    reply = server.client.completions.create(
        model="smol", prompt=PROSE * 8, max_tokens=0, echo=True, logprobs=0
    )
    assert_close(torch.tensor(reply.choices[0].logprobs.token_logprobs[1:]), expected, atol=1e-3, rtol=0)
