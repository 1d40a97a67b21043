"""The flags that describe a run, under vLLM's and ipex-llm's names.

Flags whose feature does not exist are declared too. They get a plain answer.
"""

import argparse
from collections.abc import Iterator

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import DEFAULT_QUEUED_REQUESTS
from xpu_llm.checkpoint.quantized.config import METHOD_ALIASES, METHODS
from xpu_llm.cli.model_flags import add_file_flags, add_media_flags
from xpu_llm.cli.parser import Parser, number, one_of, size, whole_number
from xpu_llm.cli.parser_flags import add_parser_flags, parsers_without_effect
from xpu_llm.cli.server_flags import add_server_flags
from xpu_llm.launch.speculation import speculative_config
from xpu_llm.quant.format_names import FLOAT_NAMES, LOW_BIT_NAMES, NARROW_CACHE_NAMES, format_named
from xpu_llm.quant.formats import FORMATS, GROUP_SIZES

_KV_DTYPES = {"auto": None, **FLOAT_NAMES, **NARROW_CACHE_NAMES}
_QUANTIZATIONS = {name: name for name in (*METHODS, "gguf", *LOW_BIT_NAMES)} | METHOD_ALIASES
_LOAD_FORMATS = ("auto", "safetensors", "gguf", "dummy")
PLAN_ONLY = ("json", "html", "users", "card_memory", "card_bandwidth")

# Accepted, and named once as having no effect. The replies are the same without them.
_IDLE_SWITCHES = (
    "--disable-custom-all-reduce",
    "--disable-async-output-proc",
    "--enable-chunked-prefill",
    "--no-enable-chunked-prefill",
    "--disable-log-stats",
    "--disable-frontend-multiprocessing",
    "--use-v2-block-manager",
)
_IDLE_VALUES = (
    "--num-scheduler-steps",
    "--max-seq-len-to-capture",
    "--tokenizer-mode",
)

_IDLE_ON_CPU = ("--enforce-eager", "--gpu-memory-utilization")


def _names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _low_bit(text: str) -> str:
    try:
        return format_named(text).name
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_plan_flags(parser: Parser) -> None:
    flag = parser.add_argument_group("planning").add_argument
    flag("--users", type=whole_number(1), help="who must fit at full context; without --device, lists GPUs")
    flag("--context", type=whole_number(1), dest="max_model_len", metavar="TOKENS", help="--max-model-len")
    flag("--card-memory", type=size, metavar="SIZE", help="describes a GPU that is not in the catalogue")
    flag("--card-bandwidth", type=number(0, 1e6), metavar="GB/S", help="of that GPU, for the speed estimate")
    flag("--json", action="store_true", help="print JSON")
    flag("--html", metavar="FILE", help="also write the plan as a page with charts")


def add_run_flags(parser: Parser) -> None:
    parser.set_defaults(users=None, card_memory=None, card_bandwidth=None)
    count = whole_number(1)
    flag = parser.add_argument_group("model").add_argument
    flag("model", nargs="?", default=argparse.SUPPRESS, metavar="MODEL", help="the same as --model")
    flag("--model", help="a hub id, a folder or a GGUF file")
    flag("--served-model-name", nargs="+", metavar="NAME", help="the names in the API (default: --model)")
    flag("--chat-template", help="a Jinja template, or a file that holds one")
    flag("--load-format", type=one_of(_names(*_LOAD_FORMATS)), help="dummy: random weights")
    flag("--low-bit-model-path", metavar="FOLDER", help="take the weights from this saved low-bit model")
    flag("--low-bit-save-path", metavar="FOLDER", help="save the low-bit model there, then serve it")
    flag("--seed", type=whole_number(-(1 << 63), 1 << 64), help="for requests that bring no seed")
    add_file_flags(parser)
    add_media_flags(parser)

    flag = parser.add_argument_group("precision").add_argument
    flag("--dtype", type=one_of({"auto": None, **FLOAT_NAMES}), help="of float weights and the KV cache")
    flag("--load-in-low-bit", type=_low_bit, metavar="FORMAT", help=", ".join(FORMATS))
    flag("--quantization", type=one_of(_QUANTIZATIONS), help="the checkpoint's method, or a low-bit format")
    flag("--group-size", type=one_of({str(size): size for size in GROUP_SIZES}), help="weights per scale")
    flag(
        "--kv-cache-dtype",
        type=one_of(_KV_DTYPES),
        help="int8 or fp8 halve it (default: --dtype, or float16 with low-bit weights)",
    )

    flag = parser.add_argument_group("device").add_argument
    flag("--device", help="auto, cpu, xpu or cuda; for `plan` also a catalogue name or a .json file")
    flag(
        "--backend",
        type=str.lower,
        metavar="NAME",
        help="instead of the device's own: reference, triton, a plug-in",
    )
    flag("--enforce-eager", action="store_const", const=True, help="capture no graphs on a GPU")
    flag(
        "--threads",
        type=whole_number(1, 1024),
        help="on each machine (default: the physical cores that may be used)",
    )
    for long, short, text in (
        ("--tensor-parallel-size", "-tp", "ranks that share each layer"),
        ("--pipeline-parallel-size", "-pp", "stages, each with some of the layers"),
    ):
        flag(long, short, type=whole_number(1, 1024), default=1, metavar="COUNT", help=text)
    flag("--distributed-executor-backend", type=one_of(_names("mp", "ray")), help="ray: several machines")
    flag("--worker-use-ray", action="store_const", const=True, help=argparse.SUPPRESS)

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
    flag("--gpu-memory-utilization", type=number(0, 1), metavar="SHARE", help="of each GPU (default: 0.9)")
    flag("--preemption-mode", type=one_of(_names("recompute", "swap")), help="default: recompute")
    flag(
        "--swap-space",
        type=number(0, 1e6, may_be_lowest=True),
        metavar="GIB",
        help="per rank (default: the KV cache's size, up to 4)",
    )
    flag(
        "--state-snapshots",
        type=whole_number(0),
        metavar="COUNT",
        help="recurrent states kept for prefix reuse (default: twice --max-num-seqs, at least 4)",
    )
    flag("--allow-overcommit", action="store_true", help="start even if the plan does not fit")

    flag = parser.add_argument_group("scheduling").add_argument
    switch = argparse.BooleanOptionalAction
    flag("--enable-prefix-caching", action=switch, default=True, help="default: on")
    flag("--async-scheduling", action=switch, default=False, help="plan a step while the last one runs")
    flag(
        "--speculative-config",
        type=speculative_config,
        metavar="JSON",
        help='the same text sooner: {"method": "ngram"}, or {"model": "A_SMALL_ONE"}',
    )
    flag(
        "--step-timeout",
        type=number(0, 1e9),
        default=30,
        metavar="SECONDS",
        help="restart an engine that makes no progress for so long (default: 30)",
    )
    flag(
        "--max-queued-requests",
        type=whole_number(0),
        default=DEFAULT_QUEUED_REQUESTS,
        metavar="COUNT",
        help=f"beyond --max-num-seqs; more get a 429 (default: {DEFAULT_QUEUED_REQUESTS})",
    )

    add_server_flags(parser)
    add_parser_flags(parser)

    for name in _IDLE_SWITCHES:
        parser.add_argument(name, action="store_const", const=True, help=argparse.SUPPRESS)
    for name in _IDLE_VALUES:
        parser.add_argument(name, help=argparse.SUPPRESS)


def flags_without_effect(options: argparse.Namespace, on_gpu: bool = False) -> Iterator[str]:
    for flag in (*_IDLE_SWITCHES, *_IDLE_VALUES, *(() if on_gpu else _IDLE_ON_CPU)):
        if getattr(options, flag[2:].replace("-", "_")) is not None:
            yield flag
    if options.limit_mm_per_prompt:
        yield "--limit-mm-per-prompt (only text is served)"
    if options.overwrite and options.low_bit_save_path is None:
        yield "--overwrite (without --low-bit-save-path)"
    yield from parsers_without_effect(options)
    if options.swap_space is not None and options.preemption_mode != "swap":
        yield "--swap-space (without --preemption-mode swap)"
