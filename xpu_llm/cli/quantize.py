"""xpu-llm quantize: check everything, then round, calibrate, measure and save."""

import hashlib
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from xpu_llm.base.errors import InputError, RefusedError
from xpu_llm.base.sizes import format_bytes
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.file_names import WEIGHTS_FILE
from xpu_llm.checkpoint.pooling import read_pooling
from xpu_llm.checkpoint.save_folder import SaveOrder, check_target
from xpu_llm.checkpoint.source import ModelSource, side_files
from xpu_llm.cli.parser import Parser, args_of, argument_type
from xpu_llm.cli.quantize_process import run_quantizer
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import Failed, WorkerConfig
from xpu_llm.launch.sample_tokens import tokenized_sample
from xpu_llm.launch.settings.args import FileArgs
from xpu_llm.launch.settings.checks import one_of, size, whole_number
from xpu_llm.launch.without_torch import keep_torch_out
from xpu_llm.launch.worker_configs import file_fields
from xpu_llm.memory.auto_bits import with_raised_bits
from xpu_llm.memory.budget import Budget
from xpu_llm.memory.plain_tokenizer import plain_file_bytes
from xpu_llm.platforms.host import available_memory_bytes, usable_cores
from xpu_llm.quant.format_names import format_named
from xpu_llm.quant.formats import FORMATS, GROUP_SIZES, RequestedPrecision
from xpu_llm.quantizer.plan import QuantizingPlan, plan_quantizing
from xpu_llm.quantizer.task import Saved, Task
from xpu_llm.quantizer.text import Sequences, Texts, read_text
from xpu_llm.reports import report
from xpu_llm.spec.devices import GPU_KINDS

_GROUPED = ", ".join(name for name, format in FORMATS.items() if format.group_size)


def run(words: Sequence[str]) -> int:
    options = _parser().parse(words)
    if not options.model:
        raise InputError("Name a model first, as in xpu-llm quantize HuggingFaceTB/SmolLM2-135M-Instruct.")
    if options.device != "cpu" and options.calibrate is False:
        raise InputError(f"--device {options.device} is for --calibrate. Plain rounding is quick on the CPU.")
    text = read_text(options.calibrate) if isinstance(options.calibrate, Path) else None
    source = (files := args_of(FileArgs, options)).source(options.model, options.revision, is_model=True)
    tokenizer_source = files.named_tokenizer() or source
    _checked_plan(options, source, tokenizer_source)  # before anything more is downloaded
    folder = Path(options.output).expanduser()
    save = SaveOrder(str(folder), side_files(source, tokenizer_source), options.overwrite)
    planned = _checked_plan(options, source, tokenizer_source)
    keep_torch_out()
    tokenizer = Tokenizer(tokenizer_source, None, options.trust_remote_code)
    calibration, held_out = _sequences(options, tokenizer, tokenizer_source, text, planned)
    if calibration:
        save = replace(save, calibration=hashlib.sha256(repr(calibration).encode()).hexdigest()[:16])
    check_target(save, planned.engine.precision, source.folder)
    _check_room(folder, planned.weights_bytes)
    if not describe(source).is_final:
        source.weight_files()
        planned = _checked_plan(options, source, tokenizer_source)
    peak, budget = format_bytes(planned.peak_bytes), format_bytes(planned.budget_bytes)
    print(f"Quantizing {options.model} takes at most {peak} of memory, of {budget}.", flush=True)

    config = WorkerConfig(
        **file_fields(source, planned.engine.config.model),
        backend="cpu",
        precision=planned.engine.precision,
        limits=planned.engine.limits,
        reuse_prefixes=False,
        sample_tokens=tokenized_sample(tokenizer),
    )
    del tokenizer
    task = Task(config, save, calibration, held_out, options.device)
    if isinstance(result := run_quantizer(task), Failed):
        print(result.reason, file=sys.stderr)
        return result.exit_status
    _print_result(task, result, f"the end of {options.calibrate}" if text else "Python's manual")
    return 0


def _parser() -> Parser:
    parser = Parser(prog="xpu-llm quantize", description="Saves a float model in a low-bit format.")
    flag = parser.add_argument
    flag("--load-in-low-bit", required=True, metavar="FORMAT", help=_GROUPED)
    flag("--output", "-o", required=True, metavar="DIR", help="the folder to save to")
    flag(
        "--group-size",
        type=argument_type(one_of({str(size): size for size in GROUP_SIZES})),
        help="weights per scale",
    )
    flag(
        "--calibrate",
        nargs="?",
        type=lambda name: Path(name).expanduser(),
        const=True,
        default=False,
        metavar="TEXT",
        help="fit the weights to a text file, or without one to a text that the model writes",
    )
    flag(
        "--device",
        type=argument_type(one_of({name: name for name in ("cpu", *GPU_KINDS)})),
        default="cpu",
        help="cpu, or xpu or cuda to calibrate on a GPU through torch",
    )
    flag(
        "--threads",
        type=argument_type(whole_number(1, 1024)),
        help="default: the physical cores that may be used",
    )
    flag(
        "--memory-limit",
        type=argument_type(size),
        metavar="SIZE",
        help="for all processes together, such as 6GiB",
    )
    parser.add_flags(FileArgs, leave_out={"load_format"})
    return parser


def _checked_plan(options: Namespace, source: ModelSource, tokenizer: ModelSource) -> QuantizingPlan:
    if (format := format_named(options.load_in_low_bit)).group_size is None:
        raise InputError(f"{format.name} is not a low-bit format. These are: {_GROUPED}.")
    if options.model.lower().endswith(".gguf") or source.is_gguf:
        raise InputError(f"{options.model} is a GGUF file. Quantizing needs the float model in safetensors.")
    if read_pooling(source, None):
        raise InputError(f"{options.model} embeds or scores, and only models that generate can be saved.")
    if (model := describe(source).model).stored is not None:
        raise InputError(
            f"{options.model} is already quantized ({model.stored.name}). Use its float original."
        )
    precision = RequestedPrecision(format.name, group_size=options.group_size)
    planned = plan_quantizing(
        model,
        with_raised_bits(model, precision) if format.is_rotated and options.calibrate else precision,
        Budget(available_memory_bytes(), options.memory_limit),
        options.threads or usable_cores(),
        calibrates=options.calibrate is not False,
        samples=options.calibrate is True,
        on_gpu=options.device != "cpu",
        plain_tokenizer_bytes=plain_file_bytes(tokenizer, options.trust_remote_code),
    )
    if gaps := report.gaps(planned.engine):
        raise InputError("\n".join(f"This version does not support {gap}." for gap in gaps))
    if not planned.fits:
        raise RefusedError(_refusal(options, planned))
    return planned


def _refusal(options: Namespace, planned: QuantizingPlan) -> str:
    parts = {"weights": planned.weights_bytes, "calibration": planned.calibration_bytes}
    parts["the rest"] = planned.peak_bytes - sum(parts.values())
    is_limited = options.memory_limit == planned.budget_bytes
    ways = ["Raise --memory-limit" if is_limited else "Free some memory", "choose a format with fewer bits"]
    if planned.peak_bytes - planned.calibration_bytes <= planned.budget_bytes:
        ways.append("leave out --calibrate")
    return (
        f"Refused: quantizing {options.model} needs {format_bytes(planned.peak_bytes)} of memory, and "
        f"{'--memory-limit' if is_limited else 'this machine'} offers {format_bytes(planned.budget_bytes)}.\n"
        f"  {'   '.join(f'{name} {format_bytes(size)}' for name, size in parts.items() if size)}\n"
        f"{', or '.join(ways)}."
    )


def _check_room(folder: Path, needed_bytes: int) -> None:
    """Saving comes last, so whatever would make it fail must be found now."""
    try:
        existing = next(
            path for path in (folder, *folder.absolute().parents) if path.is_symlink() or path.exists()
        )
        tempfile.TemporaryFile(dir=existing).close()  # permissions do not tell everything
        free_bytes = shutil.disk_usage(existing).free
    except OSError as error:
        raise InputError(f"Cannot save to {folder}: {error.strerror or error}.") from None
    if free_bytes < needed_bytes:
        sizes = f"{format_bytes(needed_bytes)}, and its disk has {format_bytes(free_bytes)} free"
        raise InputError(f"Cannot save to {folder}: the model takes {sizes}.")


def _sequences(
    options: Namespace, tokenizer: Tokenizer, source: ModelSource, text: str | None, planned: QuantizingPlan
) -> tuple[Sequences, Sequences]:
    """To calibrate on, and to measure on."""
    texts = Texts(tokenizer, planned.engine.limits.max_model_len)
    if text is None:
        calibration, held_out = texts.openings() if options.calibrate else [], texts.python_manual()
    else:
        calibration, held_out = texts.split(text, options.calibrate)
    if (highest := max(map(max, calibration + held_out))) >= (
        count := planned.engine.config.model.vocab_size
    ):
        raise InputError(
            f"The tokenizer of {source.name} gives token {highest}, and the model has only {count}. "
            "Name the model's own with --tokenizer."
        )
    return calibration, held_out


def _print_result(task: Task, result: Saved, text_name: str) -> None:
    format = task.config.precision.layers
    saved_bytes = Path(task.save.folder, WEIGHTS_FILE).stat().st_size
    float_bytes = sum(map(os.path.getsize, task.config.weight_paths or ()))
    rounded = f" ({result.rounded_divergence:.4f} without calibration)" if task.calibration else ""
    raised = f", {count} matrices with more bits" if (count := len(task.config.precision.chosen)) else ""
    print(
        f"Saved {task.save.folder} in {format.name}, groups of {format.group_size}{raised}.\n"
        f"Size: {format_bytes(saved_bytes)} (the float model has {format_bytes(float_bytes)})\n"
        f"KL divergence: {result.divergence:.4f}{rounded}, "
        f"on {sum(map(len, task.held_out))} tokens from {text_name}"
    )
