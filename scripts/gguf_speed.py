"""Sets GGUF files beside llama.cpp: the weights' size, the perplexity on a text, and the speed."""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import torch
from kl_divergence import CHUNK_TOKENS, SCORED, read_saved_logits
from servers import OURS, serving
from transformers import AutoModelForCausalLM

from xpu_llm.platforms.host import usable_cores

LIMITS = ["--device", "cpu", "--max-model-len", "1024", "--max-num-seqs", "1"]


def command_line(*words: object) -> dict:
    command = [Path(sys.executable).with_name("xpu-llm"), *words, "--json"]
    return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)


@torch.inference_mode()
def float32_perplexity(file: Path, chunks: list[list[int]]) -> float:
    """Of the file's weights, with activations that are not rounded."""
    model = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    losses = [
        torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, SCORED], tokens[1:][SCORED])
        for tokens in torch.tensor(chunks)
    ]
    return math.exp(torch.stack(losses).mean())


def perplexities(options: argparse.Namespace, file: Path, url: str) -> tuple[float, float, float]:
    """Ours, llama.cpp's and transformers', of the second half of each chunk."""
    with tempfile.TemporaryDirectory() as folder:
        command = [options.llama_cpp / "llama-perplexity", "-m", file, "-f", options.text, "-c", CHUNK_TOKENS]
        command += [
            "--chunks",
            options.chunks,
            "-t",
            usable_cores(),
            "--save-all-logits",
            Path(folder, "logits"),
        ]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        chunks = [tokens for tokens, _ in read_saved_logits(Path(folder, "logits"))]
    scores = []
    for tokens in chunks:
        body = {"prompt": tokens, "echo": True, "logprobs": 0, "max_tokens": 1}
        (choice,) = httpx.post(f"{url}/v1/completions", json=body, timeout=600, trust_env=False).json()[
            "choices"
        ]
        scores += choice["logprobs"]["token_logprobs"][CHUNK_TOKENS // 2 + 1 : CHUNK_TOKENS]
    theirs = float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])
    return math.exp(-sum(scores) / len(scores)), theirs, float32_perplexity(file, chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--text", help="without it, the perplexity is left out")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--runs", type=int, default=3, help="with 0, the speed is left out")
    options = parser.parse_args()
    for file in options.files:
        size = command_line("plan", file, *LIMITS)["per_device"]["weights_bytes"] / file.stat().st_size
        cells = [file.stem, f"{size:.3f}"]
        with ExitStack() as servers:
            ours = servers.enter_context(serving(*OURS, file, *LIMITS))
            if options.text:
                cells += [f"{value:.3f}" for value in perplexities(options, file, ours)]
            if options.runs:
                peer = [
                    options.llama_cpp / "llama-server",
                    "-m",
                    file,
                    "-t",
                    usable_cores(),
                    "-c",
                    1024,
                    "-np",
                    1,
                ]
                words = ["bench", ours, "--runs", options.runs, "--workload=one-user", "--workload=prompt"]
                for flash in ("on", "off"):
                    words += [
                        "--peer-url",
                        servers.enter_context(serving(*peer, "--cache-ram", 0, "-fa", flash)),
                    ]
                for result in command_line(*words)["workloads"]:
                    speeds = result["ours"], result["peer"]
                    cells.append("{:.1f} and {:.1f}: {:.2f}".format(*speeds, speeds[0] / speeds[1]))
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
