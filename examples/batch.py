"""Many prompts at once on the engine, as with vLLM's LLM class."""

import sys

from xpu_llm import LLM, SamplingParams

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
llm = LLM(name, load_in_low_bit="rot4", max_model_len=1024)

countries = ["France", "Japan", "Egypt", "Peru"]
conversations = [[{"role": "user", "content": f"What is the capital of {country}?"}] for country in countries]
for result in llm.chat(conversations, SamplingParams(temperature=0, max_tokens=40)):
    print(result.outputs[0].text)
