"""An ipex-llm script with its import changed: loads a model in 4 bits and streams a reply."""

import sys

import torch
from transformers import AutoTokenizer, TextStreamer

from xpu_llm.transformers import AutoModelForCausalLM  # was: ipex_llm.transformers

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
device = "xpu" if torch.xpu.is_available() else "cuda" if torch.cuda.is_available() else "cpu"

model = AutoModelForCausalLM.from_pretrained(name, load_in_4bit=True, optimize_model=True, use_cache=True)
model = model.half().to(device)
tokenizer = AutoTokenizer.from_pretrained(name)

messages = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
with torch.inference_mode():
    model.generate(**prompt, max_new_tokens=40, lookahead=3, streamer=streamer)
