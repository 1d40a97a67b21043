"""Each format's size, quality and speed on the CPU engine, as a Markdown table.

Quality is the mean KL divergence from the float32 model in transformers, on Python's reference topics.
Speed is one user's, in runs that alternate with sym_int4's, so that a machine's drift cancels in the ratio.
"""

import argparse
import time
from pydoc_data.topics import topics
from statistics import median

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from xpu_llm.base.run import Limits
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import EngineRequest, Submit, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.memory.table import weight_bytes_per_token
from xpu_llm.platforms.host import usable_cores
from xpu_llm.quant.formats import FORMATS, RequestedPrecision
from xpu_llm.spec.shards import shard_shapes

CHUNK_TOKENS = 512
SCORED = slice(CHUNK_TOKENS // 2, CHUNK_TOKENS - 1)
PROMPT_TOKENS, REPLY_TOKENS = 32, 32


class Loaded:
    def __init__(self, source: ModelSource, format: str, group_size: int | None) -> None:
        model = read_model_spec(config := source.require("config.json"))
        limits = Limits(usable_cores(), CHUNK_TOKENS, CHUNK_TOKENS, CHUNK_TOKENS, 16, CHUNK_TOKENS // 16)
        precision = RequestedPrecision(format, group_size=group_size).resolve(model.dtype)
        worker_config = WorkerConfig(
            str(config), list(map(str, source.weight_files())), "cpu", precision, limits, False
        )
        self._runner = Runner(worker_config, WorkerHealth())
        self._engine = Engine(worker_config, self._runner)
        self.bits = 8 * precision.layers.row_bytes(1024) / 1024
        self.bytes_per_token = weight_bytes_per_token(
            model, precision, *shard_shapes(model, precision, limits.parallel)
        )

    def log_probabilities(self, chunk: list[int]) -> Tensor:
        # A chunk is one step and one slice of logits, so the buffer then holds them all.
        self._run(EngineRequest(chunk, 0, top_logprobs=0, scores_prompt=True))
        return self._runner.sampler.logits[SCORED].log_softmax(1)

    def tokens_per_second(self, prompt: list[int]) -> float:
        first, *_, last = self._run(EngineRequest(prompt, 1 + REPLY_TOKENS))
        return REPLY_TOKENS / (last - first)

    def _run(self, request: EngineRequest) -> list[float]:
        """When each step ended."""
        self._engine.submit(Submit(0, request))
        ends = []
        while self._engine.busy:
            self._engine.launch()
            self._engine.collect()
            ends.append(time.perf_counter())
        return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--format", action="append", choices=FORMATS, help="default: all but float32")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer("".join(topics.values())[: 10 * CHUNK_TOKENS * options.chunks]).input_ids
    chunks = torch.tensor(tokens[: CHUNK_TOKENS * options.chunks]).view(options.chunks, -1)
    exact = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    with torch.no_grad():
        expected = torch.cat([exact(chunk[None]).logits[0, SCORED].log_softmax(1) for chunk in chunks])
    del exact

    source, prompt = ModelSource(options.model), tokens[:PROMPT_TOKENS]
    base = Loaded(source, "sym_int4", None)
    print("| Format | Bits per weight | KL divergence | Tokens/s | Bytes/s against `sym_int4` |")
    print("|---|--:|--:|--:|--:|")
    for name in options.format or [name for name in FORMATS if name != "float32"]:
        loaded = Loaded(source, name, options.group_size)
        observed = torch.cat([loaded.log_probabilities(chunk) for chunk in chunks.tolist()])
        divergence = (expected.exp() * (expected - observed)).sum(1).mean()
        pairs = [
            (loaded.tokens_per_second(prompt), base.tokens_per_second(prompt)) for _ in range(options.runs)
        ]
        share = (
            median(ours / theirs for ours, theirs in pairs) * loaded.bytes_per_token / base.bytes_per_token
        )
        speed = median(ours for ours, _ in pairs)
        print(f"| `{name}` | {loaded.bits:g} | {divergence:.4f} | {speed:.1f} | {share:.0%} |", flush=True)
        del loaded


if __name__ == "__main__":
    main()
