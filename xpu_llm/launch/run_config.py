"""From flags to the run that they describe. `serve` and `plan` agree because both come here."""

from argparse import Namespace
from dataclasses import replace

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import ParallelConfig, RequestedLimits
from xpu_llm.base.sizes import GIB
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.launch.device import chosen_traits
from xpu_llm.launch.placement import Placement
from xpu_llm.launch.sources import source_named, tokenizer_named
from xpu_llm.launch.speculation import read_draft
from xpu_llm.memory.plain_tokenizer import plain_file_bytes
from xpu_llm.memory.plan import RunConfig
from xpu_llm.memory.stages import with_stages
from xpu_llm.quant.format_names import LOW_BIT_NAMES
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec


def model_name(options: Namespace) -> str:
    if not (name := options.model or options.low_bit_model_path):
        raise InputError("Name a model, as in --model HuggingFaceTB/SmolLM2-1.7B-Instruct.")
    return str(name)


def weights_source(options: Namespace) -> ModelSource:
    if options.low_bit_model_path:
        return source_named(options, options.low_bit_model_path, is_model=True)
    return source_named(options, model_name(options), options.revision, is_model=True)


def tokenizer_source(options: Namespace) -> ModelSource:
    if options.tokenizer:
        return tokenizer_named(options)
    if options.low_bit_model_path and (saved := weights_source(options)).find("tokenizer.json"):
        return saved
    return source_named(options, model_name(options), options.revision, is_model=True)


def read_run_config(options: Namespace, model: ModelSpec, placement: Placement | None = None) -> RunConfig:
    if options.low_bit_model_path and not (model.stored and model.stored.is_ours):
        raise InputError(
            f"--low-bit-model-path {options.low_bit_model_path} is not a saved low-bit model. "
            "Give it as --model, and make one with --low-bit-save-path."
        )
    if options.users and options.max_num_seqs and options.users > options.max_num_seqs:
        raise InputError(f"--users {options.users} is more than --max-num-seqs {options.max_num_seqs}.")
    placement = placement or Placement(options)
    budget = placement.budget()
    limits = RequestedLimits(
        threads=placement.threads(budget),
        max_model_len=options.max_model_len,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_num_seqs=options.max_num_seqs,
        block_size=options.block_size,
        kv_blocks=options.num_gpu_blocks_override,
        users=options.users,
        parallel=ParallelConfig(options.tensor_parallel_size, options.pipeline_parallel_size),
        swaps=options.preemption_mode == "swap",
        swap_bytes=None if options.swap_space is None else int(options.swap_space * GIB),
        max_queued_requests=options.max_queued_requests,
        state_snapshots=options.state_snapshots if options.enable_prefix_caching else 0,
    )
    precision, traits = requested_precision(options, model), chosen_traits(options, budget.gpu)
    if traits.on_gpu and FAMILIES[model.family].overflows_float16:
        precision = replace(precision, low_bit_dtype="bfloat16")
    draft = read_draft(options, model, precision)
    return with_stages(
        RunConfig(model, precision, limits, traits, budget, draft, plain_tokenizer_bytes(options))
    )


def plain_tokenizer_bytes(options: Namespace) -> int:
    is_named = options.tokenizer or options.model or options.low_bit_model_path
    return plain_file_bytes(tokenizer_source(options), options.trust_remote_code) if is_named else 0


def requested_precision(options: Namespace, model: ModelSpec) -> RequestedPrecision:
    low_bit, named = options.load_in_low_bit, options.quantization
    if named == "gguf" and model.stored is None and weights_source(options).gguf_file():
        named = None  # as in vLLM, it may name the kind of file, whatever that holds
    if named in LOW_BIT_NAMES and (model.stored is None or model.stored.is_ours):
        low_bit = low_bit or LOW_BIT_NAMES[named]
    elif named is not None and (
        model.stored is None or named not in (model.stored.name, *model.stored.also_called)
    ):
        stored = model.stored.name if model.stored else "not quantized"
        raise InputError(f"--quantization {named} contradicts the checkpoint, which is {stored}.")
    return RequestedPrecision(low_bit, options.dtype, options.kv_cache_dtype, options.group_size)
