import pytest
import torch

from tests.engine.test_adapters import PROMPT, with_adapters
from xpu_llm import LLM, InputError, LoRARequest, SamplingParams


def test_each_prompt_gets_the_adapter_that_it_asks_for(tmp_path, small_model):
    base, adapters, expected = with_adapters(tmp_path, "llama")
    requests = [LoRARequest(name, id, str(adapters[id])) for id, name in enumerate("ab")]
    modules = [f"{request.lora_name}={request.lora_path}" for request in requests]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(base, tokenizer=small_model, device="cpu", enable_lora=True, lora_modules=modules) as llm:
        results = llm.generate([PROMPT] * 3, params, lora_request=[*requests, None])
        results += llm.generate(PROMPT, params, lora_request=requests[1])
        with pytest.raises(InputError, match="one for each of the 3"):
            llm.generate([PROMPT] * 3, params, lora_request=requests)
    found = [[next(iter(step.values())).logprob for step in one.prompt_logprobs[1:]] for one in results]
    assert (torch.tensor(found) - expected[[0, 1, 3, 1]]).abs().max() < 1e-3
