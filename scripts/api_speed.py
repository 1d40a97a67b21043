"""`model.generate` for one user on the CPU: ours beside transformers in floats and in bitsandbytes' NF4.

All are loaded at once and take turns. bitsandbytes needs `pip install accelerate bitsandbytes`.
"""

import argparse
import resource
import time
from statistics import median
from typing import Any

import torch
import transformers

from xpu_llm.transformers import AutoModelForCausalLM


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def speeds(model: Any, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    """Tokens a second after the first one, and over the whole call."""
    start, clock = time.perf_counter(), Clock()
    model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, streamer=clock)
    return (tokens - 1) / (clock.times[-1] - clock.times[1]), tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--format", default="sym_int4")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    models = {"xpu-llm": AutoModelForCausalLM.from_pretrained(options.model, load_in_low_bit=options.format)}
    print(f"Loading peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20):.2f} GiB.")
    load = transformers.AutoModelForCausalLM.from_pretrained
    models |= {name: load(options.model, dtype=name) for name in ("float32", "bfloat16", "float16")}
    for dtype in ("float32", "bfloat16"):
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        models[f"NF4 in {dtype}"] = load(
            options.model, quantization_config=nf4, dtype=dtype, device_map="cpu"
        )

    prompt = torch.randint(100, 10_000, (1, 32), generator=torch.Generator().manual_seed(0))
    for model in models.values():
        speeds(model, prompt[:, :1], 2)  # reads mapped weights in
    runs = [
        {name: speeds(model, prompt, options.tokens) for name, model in models.items()}
        for _ in range(options.runs)
    ]
    for name in models:
        decoding, whole = (median(run[name][part] for run in runs) for part in (0, 1))
        print(f"{name:16} {decoding:5.2f} tokens/s after the first, {whole:5.2f} over the whole call")


if __name__ == "__main__":
    main()
