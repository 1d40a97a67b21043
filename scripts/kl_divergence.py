"""Mean KL divergence from the float32 model: ours in a low-bit format, beside llama.cpp's on GGUF files.

llama-perplexity cuts the text into chunks and saves its distributions for the second half of each.
transformers and our engine then read the very same tokens.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from xpu_llm.base.run import Limits
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import EngineRequest, Submit, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.platforms.host import usable_cores
from xpu_llm.quant.formats import RequestedPrecision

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


def peer_chunks(options: argparse.Namespace, gguf: str) -> Iterator[tuple[list[int], Tensor]]:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "logits"
        command = [options.llama_perplexity, "-m", gguf, "-f", options.text, "-c", str(CHUNK_TOKENS)]
        command += ["--chunks", options.chunks, "-t", str(usable_cores()), "--save-all-logits", str(saved)]
        subprocess.run(command, check=True)
        yield from read_saved_logits(saved)


def our_chunks(
    name: str, format: str | None, chunks: list[list[int]], kv_dtype: str | None = None
) -> Iterator[Tensor]:
    source = ModelSource(name)
    config = source.require("config.json")
    limits = Limits(usable_cores(), CHUNK_TOKENS, CHUNK_TOKENS, CHUNK_TOKENS, 16, CHUNK_TOKENS // 16)
    precision = RequestedPrecision(format, None, kv_dtype).resolve("float32", read_model_spec(config).stored)
    worker_config = WorkerConfig(str(config), list(map(str, source.weight_files())), "cpu", precision, limits)
    runner = Runner(worker_config, WorkerHealth())
    engine = Engine(worker_config, runner)
    for tokens in chunks:
        # A chunk is one step and one slice of logits, so the buffer then holds them all.
        engine.submit(Submit(0, EngineRequest(tokens, 0, top_logprobs=0, scores_prompt=True)))
        engine.launch()
        engine.collect()
        yield runner.sampler.logits[SCORED].log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--format", default="sym_int4")
    parser.add_argument("--kv-cache-dtype", nargs="+", default=[], help="the format with these caches too")
    parser.add_argument("--saved", nargs="+", default=[], help="folders that `xpu-llm quantize` made of it")
    parser.add_argument("--gguf", nargs="+", required=True, help="from llama.cpp; ratios are to the first")
    parser.add_argument("--llama-perplexity", required=True, help="the program's path")
    parser.add_argument("--text", required=True, help="a file of at least 1,024 tokens")
    parser.add_argument("--chunks", default="8")
    options = parser.parse_args()

    chunks, baseline = map(list, zip(*peer_chunks(options, options.gguf[0]), strict=True))
    exact = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    with torch.no_grad():
        references = [exact(torch.tensor([tokens])).logits[0, SCORED].log_softmax(1) for tokens in chunks]
    del exact

    def mean(others: Iterable[Tensor]) -> float:
        return float(torch.cat([divergence(*pair) for pair in zip(references, others, strict=True)]).mean())

    means = {options.gguf[0]: mean(baseline)}
    means |= {gguf: mean(values for _, values in peer_chunks(options, gguf)) for gguf in options.gguf[1:]}
    means[options.format] = mean(our_chunks(options.model, options.format, chunks))
    for dtype in options.kv_cache_dtype:
        means[f"{dtype} cache"] = mean(our_chunks(options.model, options.format, chunks, dtype))
    means |= {folder: mean(our_chunks(folder, None, chunks)) for folder in options.saved}
    print(f"{sum(map(len, references))} positions")
    for name, value in means.items():
        print(f"{name}: {value:.4f}, ratio {value / means[options.gguf[0]]:.3f}")


if __name__ == "__main__":
    main()
