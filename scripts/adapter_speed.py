"""What four LoRA adapters in one batch cost, beside a server without any. They adapt every layer's matrices.

The words are the model and more flags for both servers. The adapters are random.
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import torch
import transformers
from safetensors.torch import save_file
from servers import OURS, serving

NAMES = "a", "b", "c", "d"
# Users, and each one's tokens in and out.
WORKLOADS = {"4 users": (4, 16, 96), "16 users": (16, 128, 128), "4 prompts": (4, 256, 1)}


def write_adapter(model: str, folder: Path, rank: int) -> None:
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    tensors = {}
    for name, module in shapes.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers." in name:
            tensors[f"{name}.lora_A.weight"] = torch.randn(rank, module.in_features) / 100
            tensors[f"{name}.lora_B.weight"] = torch.randn(module.out_features, rank) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))


def complete(url: str, tokens_in: int, tokens_out: int, model: str) -> None:
    body = {"model": model, "prompt": random.choices(range(1000, 32000), k=tokens_in)}
    body |= {"max_tokens": tokens_out, "ignore_eos": True, "temperature": 0}
    httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=None).raise_for_status()


def seconds(url: str, models: tuple[str, ...], users: int, tokens_in: int, tokens_out: int) -> float:
    with ThreadPoolExecutor(users) as pool:
        started = time.perf_counter()
        list(pool.map(partial(complete, url, tokens_in, tokens_out), (models * users)[:users]))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--runs", type=int, default=3)
    options, flags = parser.parse_known_args()
    command = *OURS, options.model, "--max-model-len", 512, "--max-num-seqs", 16, *flags
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            write_adapter(options.model, Path(folder, name), options.rank)
        modules = (f"{name}={folder}/{name}" for name in NAMES)
        with serving(*command) as plain, serving(*command, "--lora-modules", *modules) as adapted:
            for workload, sizes in WORKLOADS.items():
                shares = [
                    seconds(plain, (options.model,), *sizes) / seconds(adapted, NAMES, *sizes)
                    for _ in range(options.runs)
                ]
                each = " ".join(f"{share:.0%}" for share in shares)
                print(f"{workload}: {median(shares):.0%} of the speed without adapters ({each})", flush=True)


if __name__ == "__main__":
    main()
