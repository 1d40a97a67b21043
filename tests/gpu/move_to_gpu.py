"""Run by test_api.py in a process that has a GPU: MODEL KIND FORMAT CPU_EMBEDDING SAVE_FOLDER."""

import sys

import torch

from tests.support.lowbit import IDS, logits, relative_error
from xpu_llm import RefusedError
from xpu_llm.transformers import AutoModelForCausalLM

folder, kind, format, cpu_embedding, saved = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(
    folder, load_in_low_bit=format, cpu_embedding=cpu_embedding == "True", attn_implementation="eager"
).half()
prompts = [IDS[:1, :1], IDS[:1, :5], IDS.repeat(4, 1)]
expected = [logits(model, ids) for ids in prompts]
if kind == "cuda":  # the stand-in wants a cap on any GPU
    torch.cuda.set_per_process_memory_fraction(1.0)
try:
    model.to(kind)
except RefusedError as error:
    assert torch.equal(logits(model, prompts[0]), expected[0])
    sys.exit(str(error))

assert model.device.type == model.lm_head.packed.storage.device.type == kind
assert model.model.embed_tokens.packed.storage.device.type == ("cpu" if cpu_embedding == "True" else kind)
for ids, on_host in zip(prompts, expected, strict=True):
    assert relative_error(logits(model, ids.to(kind)).cpu(), on_host.float()) < 0.05
assert model.generate(prompts[1].to(kind), max_new_tokens=2).shape == (1, 7)
model.save_low_bit(saved)
for back in (AutoModelForCausalLM.load_low_bit(saved, attn_implementation="eager"), model.to("cpu")):
    assert torch.equal(logits(back, prompts[2]), expected[2])
