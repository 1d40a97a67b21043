"""The flags that describe a run, under vLLM's and ipex-llm's names.

Flags whose feature does not exist are declared too. They get a plain answer, and a prefix that is
unambiguous today stays so.
"""

import argparse
import os
from collections.abc import Iterator

from xpu_llm.cli.parser import Parser, fraction, one_of, size, whole_number
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.formats import FORMATS, SYM_INT4, SYM_INT8, RequestedPrecision
from xpu_llm.spec.host import usable_cores
from xpu_llm.spec.run import RequestedLimits

_FLOATS = {
    "float32": "float32",
    "float": "float32",
    "fp32": "float32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "fp16": "float16",
}
_INTEGERS = {SYM_INT4.name: SYM_INT4.name, SYM_INT8.name: SYM_INT8.name}

# Accepted, and named once as having no effect. The replies are the same without them.
_IDLE_SWITCHES = (
    "--enforce-eager",
    "--async-scheduling",
    "--no-async-scheduling",
    "--disable-custom-all-reduce",
    "--disable-async-output-proc",
    "--worker-use-ray",
    "--enable-chunked-prefill",
    "--no-enable-chunked-prefill",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-frontend-multiprocessing",
    "--use-v2-block-manager",
    "--enable-auto-tool-choice",
)
_IDLE_VALUES = (
    "--swap-space",
    "--step-timeout",
    "--speculative-config",
    "--tool-call-parser",
    "--reasoning-parser",
    "--num-scheduler-steps",
    "--max-seq-len-to-capture",
    "--tokenizer-mode",
)


def _names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def add_run_flags(parser: Parser) -> None:
    count = whole_number(1)
    flag = parser.add_argument_group("model").add_argument
    flag("model_argument", nargs="?", metavar="MODEL", help="the same as --model")
    flag("--model", help="a hub id or a folder")
    flag("--tokenizer", help="where the tokenizer is, if not with the model")
    flag("--revision", help="a branch, tag or commit on the hub")
    flag("--served-model-name", nargs="+", metavar="NAME", help="the names in the API (default: --model)")
    flag("--trust-remote-code", action="store_true", help="let the tokenizer run the model's own code")
    flag("--chat-template", help="a Jinja template, or a file that holds one")
    flag("--load-format", type=one_of(_names("auto", "safetensors", "dummy")), help="dummy: random weights")
    flag("--seed", type=whole_number(-(1 << 63), 1 << 64), help="for requests that bring no seed")

    flag = parser.add_argument_group("precision").add_argument
    dtype = one_of({"auto": None, **_FLOATS})
    flag("--dtype", type=dtype, help="of float weights and the KV cache (default: the checkpoint's)")
    flag("--load-in-low-bit", type=one_of(_INTEGERS | _FLOATS), metavar="FORMAT", help=", ".join(FORMATS))
    flag("--quantization", type=one_of(_INTEGERS), metavar="FORMAT", help="the same as --load-in-low-bit")
    flag("--group-size", type=one_of({"32": 32}), help="weights per scale: 32")
    flag("--kv-cache-dtype", type=dtype, help="default: --dtype, or float16 with low-bit weights")

    flag = parser.add_argument_group("device").add_argument
    flag("--device", type=one_of(_names("auto", "cpu", "xpu", "cuda")), help="auto or cpu")
    flag("--backend", type=str.lower, metavar="NAME", help="cpu (the default), reference, or a plug-in")
    flag("--threads", type=whole_number(1, 1024), help="default: the physical cores that may be used")
    for long, short in (("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp")):
        flag(long, short, type=one_of({"1": 1}), help=argparse.SUPPRESS)
    flag("--distributed-executor-backend", type=one_of(_names("mp", "ray")), help=argparse.SUPPRESS)

    flag = parser.add_argument_group("memory").add_argument
    flag("--memory-limit", type=size, metavar="SIZE", help="for all processes together, such as 6GiB")
    flag(
        "--max-model-len",
        type=count,
        metavar="TOKENS",
        help="prompt plus reply (default: the model's, if it fits)",
    )
    flag("--max-num-batched-tokens", type=count, metavar="TOKENS", help="per step (default: 256)")
    flag("--max-num-seqs", type=count, metavar="COUNT", help="requests that run at once (default: 64)")
    flag("--block-size", type=whole_number(1, 1 << 16), default=16, metavar="TOKENS", help="default: 16")
    flag("--num-gpu-blocks-override", type=count, metavar="BLOCKS", help="the exact size of the KV cache")
    flag("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True, help="default: on")
    flag("--gpu-memory-utilization", type=fraction, help=argparse.SUPPRESS)
    flag("--preemption-mode", type=one_of(_names("recompute", "swap")), help=argparse.SUPPRESS)

    flag = parser.add_argument_group("server").add_argument
    flag("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    flag("--port", type=whole_number(0, 65535), default=8000, help="default: 8000; 0 takes a free one")
    flag("--api-key", default=os.environ.get("XPU_LLM_API_KEY"), help="default: $XPU_LLM_API_KEY, or none")

    for name in _IDLE_SWITCHES:
        parser.add_argument(name, action="store_const", const=True, help=argparse.SUPPRESS)
    for name in _IDLE_VALUES:
        parser.add_argument(name, help=argparse.SUPPRESS)


def flags_without_effect(options: argparse.Namespace) -> Iterator[str]:
    for flag in (
        *_IDLE_SWITCHES,
        *_IDLE_VALUES,
        "--gpu-memory-utilization",
        "--distributed-executor-backend",
    ):
        if getattr(options, flag[2:].replace("-", "_")) is not None:
            yield flag
    if options.preemption_mode == "swap":
        yield "--preemption-mode swap (preempted requests are recomputed)"


def model_name(options: argparse.Namespace) -> str:
    if not (name := options.model or options.model_argument):
        raise InputError("Name a model, as in --model HuggingFaceTB/SmolLM2-1.7B-Instruct.")
    return str(name)


def backend_name(options: argparse.Namespace) -> str:
    if options.device in ("xpu", "cuda"):
        raise InputError(f"--device {options.device} is not supported: this version runs on the CPU only.")
    return str(options.backend or "cpu")


def requested_precision(options: argparse.Namespace) -> RequestedPrecision:
    low_bit = options.load_in_low_bit or options.quantization
    if options.quantization not in (None, low_bit):
        raise InputError(f"--quantization {options.quantization} contradicts --load-in-low-bit {low_bit}.")
    return RequestedPrecision(low_bit, options.dtype, options.kv_cache_dtype)


def requested_limits(options: argparse.Namespace) -> RequestedLimits:
    return RequestedLimits(
        threads=options.threads or usable_cores(),
        max_model_len=options.max_model_len,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_num_seqs=options.max_num_seqs,
        block_size=options.block_size,
        kv_blocks=options.num_gpu_blocks_override,
    )
