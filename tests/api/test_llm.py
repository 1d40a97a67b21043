import argparse
import asyncio
import dataclasses
import json
import re
import signal
import threading

import psutil
import pytest
import torch
import transformers

from tests.support import SMALL_MODEL
from tests.support.servers import wait_for
from xpu_llm import (
    LLM,
    EngineArgs,
    InputError,
    LoRARequest,
    RefusedError,
    SamplingParams,
    StructuredOutputsParams,
)

GREEDY = SamplingParams(temperature=0, max_tokens=12)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def engines():
    return {child for child in psutil.Process().children() if "xpu_llm.engine.worker" in child.cmdline()}


@pytest.fixture(scope="module")
def llm(small_model):
    settings = {"max_model_len": 256, "max_num_seqs": 4, "max_queued_requests": 1}
    with LLM(
        small_model,
        dtype=torch.float32,
        device="cpu",
        enable_prefix_caching=False,
        enforce_eager=False,
        **settings,
    ) as llm:
        yield llm


def test_replies_and_scores_equal_transformers(llm, small_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    tokenizer = llm.get_tokenizer()
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    expected, length = model.generate(**prompt, max_new_tokens=12), prompt["input_ids"].shape[1]
    (result,) = llm.chat(
        QUESTION, SamplingParams(temperature=0, max_tokens=12, logprobs=2, prompt_logprobs=0)
    )
    (reply,) = result.outputs
    assert result.prompt_token_ids + reply.token_ids == expected[0].tolist()
    assert (reply.text, reply.finish_reason) == (
        tokenizer.decode(expected[0, length:], skip_special_tokens=True),
        "stop",
    )

    scores = model(expected).logits[0, :-1].log_softmax(1).gather(1, expected[0, 1:, None])[:, 0].tolist()
    first, *steps = result.prompt_logprobs + reply.logprobs
    assert first is None
    ours = [step[token].logprob for step, token in zip(steps, expected[0, 1:].tolist(), strict=True)]
    assert ours == pytest.approx(scores, abs=1e-3)
    assert reply.cumulative_logprob == pytest.approx(sum(scores[length - 1 :]), abs=1e-2)
    assert [entry.rank for entry in reply.logprobs[0].values()] == [1, 2]
    assert len(steps[0]) == 1


def test_more_prompts_than_the_queue_holds_come_back_in_order(llm, capsys):
    prompts = [f"{n} plus one is" for n in range(11)]
    params = [SamplingParams(seed=n, n=1 + n % 3, max_tokens=1 + n % 4, ignore_eos=True) for n in range(11)]
    results = llm.generate(prompts, params)
    assert "11/11" in capsys.readouterr().err
    assert [result.prompt for result in results] == prompts
    for n in (2, 10):
        assert results[n].outputs == llm.generate(prompts[n], params[n], use_tqdm=False)[0].outputs
        assert [len(reply.token_ids) for reply in results[n].outputs] == [1 + n % 4] * (1 + n % 3)
    assert not capsys.readouterr().err


def test_logit_bias_and_min_tokens(llm):
    end = llm.get_tokenizer().eos_token_id
    params = SamplingParams(logit_bias={end: 100, 777: 60}, min_tokens=3)
    (reply,) = llm.generate("One,", params)[0].outputs
    assert (reply.token_ids, reply.finish_reason) == ([777, 777, 777, end], "stop")
    with pytest.raises(InputError, match="logit_bias"):
        SamplingParams(logit_bias={1: 101})
    with pytest.raises(InputError, match="outside the vocabulary"):
        llm.generate("One,", SamplingParams(logit_bias={10**6: 1}))


def test_every_form_of_prompt_and_stop(llm):
    (plain,) = llm.generate("One, two, three,", GREEDY)
    ids, reply = plain.prompt_token_ids, plain.outputs[0]
    forms = [ids, {"prompt_token_ids": ids}, {"prompt": plain.prompt}]
    assert [result.outputs for result in llm.generate(forms, GREEDY) + llm.generate(ids, GREEDY)] == [
        [reply]
    ] * 4
    assert llm.generate([]) == []
    for stop, reason in (
        ({"stop": " five"}, " five"),
        ({"stop_token_ids": reply.token_ids[2:3]}, reply.token_ids[2]),
    ):
        stopped = llm.generate(plain.prompt, SamplingParams(temperature=0, **stop))[0].outputs[0]
        assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (" four,", "stop", reason)


def test_structured_outputs(llm):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Lima"]}}, "required": ["city"]}
    kinds = [
        StructuredOutputsParams(json=schema | {"additionalProperties": False}),
        StructuredOutputsParams(regex="[0-9]{3}"),
        StructuredOutputsParams(choice=["Oslo", "Rome"]),
        StructuredOutputsParams(grammar='root ::= "It is " [A-Z] [a-z]{2,4} "!"'),
    ]
    each = [SamplingParams(temperature=0, max_tokens=40, structured_outputs=kind) for kind in kinds]
    as_json, number, choice, sentence = (result.outputs[0].text for result in llm.chat([QUESTION] * 4, each))
    assert json.loads(as_json) == {"city": "Paris"}
    assert re.fullmatch("[0-9]{3} (Oslo|Rome) It is [A-Z][a-z]{2,4}!", f"{number} {choice} {sentence}")
    with pytest.raises(InputError, match="exactly one"):
        StructuredOutputsParams(regex="a", choice=["a"])
    with pytest.raises(InputError, match="Prompt 0"):
        llm.generate("a", SamplingParams(structured_outputs=StructuredOutputsParams(regex="(")))


def test_tools_and_variables_reach_the_template(small_model):
    template = "{{ mood }} {{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}<tool_call>"
    tools = [{"type": "function", "function": {"name": "weather", "description": "Rain?", "parameters": {}}}]
    with LLM(
        small_model, chat_template=template, tool_call_parser="hermes", device="cpu", max_model_len=512
    ) as llm:
        (result,) = llm.chat(QUESTION, GREEDY, tools=tools, chat_template_kwargs={"mood": "Calm"})
    assert result.prompt.startswith("Calm")
    assert '"weather"' in result.prompt


def test_engine_args_from_a_scripts_own_parser(llama):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.add_argument("--prompts", type=int)
    words = "--prompts 2 --device cpu --max-model-len 64 --memory-limit 3GiB --no-enable-prefix-caching"
    more = ["--model", str(llama), "--tokenizer", SMALL_MODEL, "--speculative-config", '{"method": "none"}']
    args = EngineArgs.from_cli_args(parser.parse_args([*words.split(), *more, "--dtype", "auto"]))
    assert (args.max_model_len, args.enable_prefix_caching, EngineArgs("a").model) == (64, False, "a")
    args.max_model_len = 32
    with LLM(**dataclasses.asdict(args)) as llm:
        assert len(llm.generate([1, 2], ENDLESS)[0].outputs[0].token_ids) == 30


def test_what_this_model_lacks_is_named(llm):
    with pytest.raises(InputError, match=r"lora_modules=\['sql=/adapters/sql'\]"):
        llm.generate("a", lora_request=LoRARequest("sql", 1, "/adapters/sql"))
    for call in (lambda: llm.embed("a"), lambda: llm.score("a", "b")):
        with pytest.raises(InputError, match="use generate or chat"):
            call()


def test_inside_an_event_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.chat([QUESTION, QUESTION])

    assert len(asyncio.run(cell())) == 2


def test_bad_input_is_named(llm):
    for call, message in (
        (lambda: llm.generate(["fine", "word " * 300]), "Prompt 1: .*maximum context length is 256"),
        (lambda: llm.generate([[1, 1 << 20]]), "outside the vocabulary"),
        (lambda: llm.generate([{"text": "x"}]), "must be a string"),
        (lambda: llm.generate(["a", "b"], [GREEDY]), "one for each of the 2"),
        (lambda: llm.chat([{"role": "wizard", "content": "x"}]), "role"),
        (lambda: SamplingParams(temperature=-1), "temperature"),
        (lambda: SamplingParams(prompt_logprobs=99), "prompt_logprobs"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_an_interrupt_ends_the_work_and_leaves_the_engine_usable(llm):
    def interrupt():
        wait_for(lambda: llm._model.engine.requests)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 500, ENDLESS)
    assert llm.generate("a", GREEDY)[0].outputs[0].text
    assert not llm._model.engine.requests


def test_a_killed_engine_changes_no_reply_and_a_deleted_one_ends(llama, small_model):
    others = engines()
    llm = LLM(llama, tokenizer=small_model, load_in_low_bit="nf4", device="cpu")
    params, requests = SamplingParams(seed=1, max_tokens=None, ignore_eos=True), llm._model.engine.requests
    (first,), quiet = engines() - others, llm.generate([[5, 6]] * 40, params)
    threading.Thread(target=lambda: wait_for(lambda: requests) and first.kill()).start()
    assert [r.outputs for r in llm.generate([[5, 6]] * 40, params)] == [r.outputs for r in quiet]
    assert len(quiet[0].outputs[0].token_ids) == 510
    assert len(engines() - others - {first}) == 1
    del llm
    assert engines() == others


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"max_num_seqs": 0}, "max_num_seqs: .* from 1"),
        ({"max_num_seqs": True}, "takes a value"),
        ({"enforce_eager": "no"}, "True or False"),
        ({"dtype": torch.int8}, "'int8' is not supported"),
        ({"speculative_config": {"method": 3}}, "method must be a string"),
        ({"port": 1}, "does not take port"),
    ],
)
def test_keywords_get_the_checks_of_the_flags(setting, message):
    with pytest.raises(InputError, match=message):
        LLM("any", **setting)


def test_a_start_that_cannot_succeed_says_why(llama, small_model, tmp_path):
    with pytest.raises(RefusedError, match="--memory-limit"):
        LLM(small_model, device="cpu", memory_limit="400MiB")
    with pytest.raises(InputError, match=r"max.model.length.*max.model.len"):
        LLM(small_model, max_model_length=64)
    (tmp_path / "config.json").symlink_to(llama / "config.json")
    (tmp_path / "model.safetensors").write_bytes(b"nonsense")
    with pytest.raises(InputError, match="cut off or damaged"):
        LLM(tmp_path, tokenizer=small_model, device="cpu")
