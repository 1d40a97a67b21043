"""Mean KL divergence from the float32 model: ours in a low-bit format, beside llama.cpp's on GGUF files.

llama-perplexity cuts the text into chunks and saves its distributions for the second half of each.
transformers and our engine then read the very same tokens.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.base.run import Limits, RequestedLimits
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import EngineRequest, Submit, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.launch.sample_tokens import tokenized_sample
from xpu_llm.memory.auto_bits import with_chosen_bits
from xpu_llm.memory.budget import Budget
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import RunConfig
from xpu_llm.memory.planner import useful_plan
from xpu_llm.memory.table import buffers
from xpu_llm.platforms.host import usable_cores
from xpu_llm.quant.formats import Precision, RequestedPrecision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import shape_of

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


def peer_chunks(options: argparse.Namespace, file: str, text: str) -> Iterator[tuple[list[int], Tensor]]:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "logits"
        command = [options.llama_perplexity, "-m", file, "-f", text, "-c", str(CHUNK_TOKENS)]
        command += ["--chunks", options.chunks, "-t", str(usable_cores()), "--save-all-logits", str(saved)]
        subprocess.run(command, check=True, capture_output=True)
        yield from read_saved_logits(saved)


def precision_for(model: ModelSpec, format: str | None, kv_dtype: str | None) -> Precision:
    """auto:FORMAT is auto in the memory that FORMAT needs."""
    name, _, like = format.partition(":") if format else (None, "", "")
    limits = RequestedLimits(usable_cores(), CHUNK_TOKENS, CHUNK_TOKENS)
    config = RunConfig(model, RequestedPrecision(like or name, None, kv_dtype), limits, CPU, Budget(1 << 50))
    if like:
        budget = Budget(1 << 50, useful_plan(config).host.peak_bytes)
        config = with_chosen_bits(
            replace(config, precision=replace(config.precision, low_bit=name), budget=budget)
        )
    return config.resolved_precision()


def our_chunks(
    name: str, format: str | None, chunks: list[list[int]], kv_dtype: str | None = None
) -> tuple[int, Iterator[Tensor]]:
    """The bytes of the weights, and each chunk's log-probabilities."""
    source = ModelSource(name)
    config = source.require("config.json")
    limits = Limits(usable_cores(), CHUNK_TOKENS, CHUNK_TOKENS, CHUNK_TOKENS, 16, CHUNK_TOKENS // 16)
    precision = precision_for(read_model_spec(config), format, kv_dtype)
    worker_config = WorkerConfig(str(config), list(map(str, source.weight_files())), "cpu", precision, limits)
    worker_config.sample_tokens = tokenized_sample(Tokenizer(source, None, False))
    runner = Runner(worker_config, WorkerHealth())
    shard, engine = runner.decoder.shard, Engine(worker_config, runner)
    table = buffers(shard.model, precision, shape_of(shard), limits, runner.backend.traits)
    size = sum(buffer.bytes * (len(buffer.layers) or 1) for buffer in table if buffer.kind is Kind.WEIGHTS)

    def scored(tokens: list[int]) -> Tensor:
        # A chunk is one step and one slice of logits, so the buffer then holds them all.
        engine.submit(Submit(0, EngineRequest(tokens, 0, top_logprobs=0, scores_prompt=True)))
        engine.launch()
        engine.collect()
        return runner.sampler.logits[SCORED].log_softmax(1)

    return size, map(scored, chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--format", nargs="*", default=["rot4"], help="auto:rot4 is auto in rot4's memory")
    parser.add_argument(
        "--kv-cache-dtype", nargs="+", default=[], help="the first format with these caches too"
    )
    parser.add_argument("--saved", nargs="+", default=[], help="folders with saved low-bit models of it")
    parser.add_argument("--gguf", nargs="+", required=True, help="from llama.cpp; ratios are to the first")
    parser.add_argument("--llama-perplexity", required=True, help="the program's path")
    parser.add_argument("--text", nargs="+", required=True, help="files of at least 1,024 tokens")
    parser.add_argument("--chunks", default="2", help="of each text")
    options = parser.parse_args()

    first = [list(peer_chunks(options, options.gguf[0], text)) for text in options.text]
    chunks = [tokens for own in first for tokens, _ in own]
    exact = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    with torch.no_grad():
        references = [exact(torch.tensor([tokens])).logits[0, SCORED].log_softmax(1) for tokens in chunks]
    del exact
    means: list[float] = []

    def show(name: str, size: int, others: Iterable[Tensor]) -> None:
        each = torch.stack([divergence(*pair) for pair in zip(references, others, strict=True)])
        means.append(float(each.mean()))
        by_text = " | ".join(f"{own.mean():.4f}" for own in each.split([len(own) for own in first]))
        print(
            f"| {name} | {size / 1e6:.1f} | {by_text} | {means[-1]:.4f} | {means[-1] / means[0]:.3f} |",
            flush=True,
        )

    print(f"| {sum(map(len, references))} positions | MB | {' | '.join(options.text)} | mean | ratio |")
    for index, file in enumerate(options.gguf):
        texts = (peer_chunks(options, file, text) for text in options.text) if index else first
        size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors)
        show(file, size, (values for own in texts for _, values in own))
    for format in options.format:
        show(format, *our_chunks(options.model, format, chunks))
    for dtype in options.kv_cache_dtype:
        show(f"{dtype} cache", *our_chunks(options.model, options.format[0], chunks, dtype))
    for folder in options.saved:
        show(folder, *our_chunks(folder, None, chunks))


if __name__ == "__main__":
    main()
