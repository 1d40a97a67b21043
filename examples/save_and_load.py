"""Converts a model that is already loaded, saves it, and opens it again without its float weights."""

import sys

from transformers import AutoModelForCausalLM, pipeline

from xpu_llm import optimize_model
from xpu_llm.optimize import load_low_bit, low_memory_init

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
folder = "low-bit-model"  # `xpu-llm serve low-bit-model` serves it too

optimize_model(AutoModelForCausalLM.from_pretrained(name), low_bit="asym_int5").save_low_bit(folder)

with low_memory_init():
    model = AutoModelForCausalLM.from_pretrained(folder)
model = load_low_bit(model, folder)

chat = pipeline("text-generation", model=model, tokenizer=folder)
messages = [{"role": "user", "content": "What is the capital of France?"}]
print(chat(messages, max_new_tokens=40, do_sample=False)[0]["generated_text"][-1]["content"])
