"""Mean KL divergence from the float32 model: ours in a low-bit format, beside llama.cpp's on a GGUF file.

llama-perplexity cuts the text into chunks and saves its distributions for the second half of each.
transformers and our engine then read the very same tokens.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from xpu_llm.engine.core import Engine
from xpu_llm.engine.messages import Job, Setup, Submit
from xpu_llm.engine.runner import Runner
from xpu_llm.engine.vitals import Vitals
from xpu_llm.spec.formats import RequestedPrecision
from xpu_llm.spec.host import usable_cores
from xpu_llm.spec.run import Limits
from xpu_llm.spec.source import ModelSource

CHUNK_TOKENS = 512
SCORED = slice(CHUNK_TOKENS // 2, CHUNK_TOKENS - 1)
# llama.cpp's file keeps no log-probability lower than this below the best. Ours get the same floor.
FLOOR = 16


def read_saved_logits(path: Path) -> Iterator[tuple[list[int], Tensor]]:
    """Each chunk's tokens and log-probabilities: per position a scale, an offset and 16-bit steps."""
    with path.open("rb") as file:
        if file.read(8) != b"_logits_":
            raise SystemExit("llama-perplexity wrote a file of an unknown format.")
        _, vocab_size, chunks = map(int, np.fromfile(file, np.int32, 3))
        position = np.dtype([("scale", "f4"), ("offset", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
        for tokens in np.fromfile(file, np.int32, chunks * CHUNK_TOKENS).reshape(chunks, -1):
            rows = np.fromfile(file, position, SCORED.stop - SCORED.start)
            values = rows["steps"][:, :vocab_size] * rows["scale"][:, None] + rows["offset"][:, None]
            yield tokens.tolist(), torch.from_numpy(values)


def divergence(reference: Tensor, other: Tensor) -> Tensor:
    other = other.maximum(other.amax(1, keepdim=True) - FLOOR)
    return (reference.exp() * (reference - other)).sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--format", default="sym_int4")
    parser.add_argument("--gguf", required=True, help="the same model, quantized by llama.cpp")
    parser.add_argument("--llama-perplexity", required=True, help="the program's path")
    parser.add_argument("--text", required=True, help="a file of at least 1,024 tokens")
    parser.add_argument("--chunks", default="8")
    options = parser.parse_args()

    source = ModelSource(options.model)
    limits = Limits(usable_cores(), CHUNK_TOKENS, CHUNK_TOKENS, CHUNK_TOKENS, 16, CHUNK_TOKENS // 16)
    precision = RequestedPrecision(options.format).resolve("float32")
    setup = Setup(
        str(source.require("config.json")), list(map(str, source.weight_files())), "cpu", precision, limits
    )
    runner = Runner(setup, Vitals())
    engine = Engine(setup, runner)
    torch.set_num_threads(usable_cores())
    exact = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        saved = Path(folder) / "logits"
        command = [options.llama_perplexity, "-m", options.gguf, "-f", options.text, "-c", str(CHUNK_TOKENS)]
        command += ["--chunks", options.chunks, "-t", str(limits.threads), "--save-all-logits", str(saved)]
        subprocess.run(command, check=True)
        for tokens, peer in read_saved_logits(saved):
            reference = exact(torch.tensor([tokens])).logits[0, SCORED].log_softmax(1)
            # A chunk is one step and one slice of logits, so the buffer then holds them all.
            engine.submit(Submit(0, Job(tokens, 0, alternatives=0, scores_prompt=True)))
            engine.launch()
            engine.collect()
            ours.append(divergence(reference, runner.sampler.logits[SCORED].log_softmax(1)))
            theirs.append(divergence(reference, peer))
    our_mean, their_mean = torch.cat(ours).mean(), torch.cat(theirs).mean()
    print(
        f"{len(torch.cat(ours))} positions: {options.format} {our_mean:.4f}, llama.cpp {their_mean:.4f}",
        end=", ",
    )
    print(f"ratio {our_mean / their_mean:.3f}")


if __name__ == "__main__":
    main()
