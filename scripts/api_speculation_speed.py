"""`model.generate` in bfloat16 for one user on the CPU, with and without `speculative=True`, in turns."""

import argparse
import time
from statistics import median
from typing import Any

from speculation_speed import TASKS
from transformers import AutoTokenizer

from xpu_llm.transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--task", choices=TASKS, default="open chat")
    parser.add_argument("--tokens", type=int, default=100, help="the most in a reply")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    plain, guessing = (
        AutoModelForCausalLM.from_pretrained(options.model, load_in_low_bit="bf16", speculative=speculative)
        for speculative in (False, True)
    )

    def reply(model: Any, prompt: str) -> tuple[list[int], float]:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        start = time.perf_counter()
        ids = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)
        return ids[0, inputs["input_ids"].shape[1] :].tolist(), time.perf_counter() - start

    def rate(replies: tuple[tuple[list[int], float], ...]) -> float:
        return sum(len(ids) for ids, _ in replies) / sum(seconds for _, seconds in replies)

    ratios = []
    for _ in range(options.runs):
        pairs = [(reply(plain, prompt), reply(guessing, prompt)) for prompt in TASKS[options.task]]
        before, after = map(rate, zip(*pairs, strict=True))
        differing = sum(first[0] != second[0] for first, second in pairs)
        print(f"{before:.1f} tokens/s without, {after:.1f} with; {differing} replies differ", flush=True)
        ratios.append(after / before)
    print(f"Median ratio {median(ratios):.2f}, over the whole call.")


if __name__ == "__main__":
    main()
