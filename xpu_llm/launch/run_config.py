"""From flags to the run that they describe. `serve` and `plan` agree because both come here."""

from dataclasses import replace

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import RequestedLimits
from xpu_llm.base.sizes import GIB
from xpu_llm.checkpoint.pooling import read_pooling
from xpu_llm.launch.adapters import read_adapters
from xpu_llm.launch.device import chosen_traits
from xpu_llm.launch.placement import Placement, PlannedPlacement
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.launch.speculation import with_speculation
from xpu_llm.launch.vision import with_vision
from xpu_llm.memory.auto_bits import with_chosen_bits
from xpu_llm.memory.plain_tokenizer import plain_file_bytes
from xpu_llm.memory.plan import RunConfig
from xpu_llm.memory.stages import with_stages
from xpu_llm.quant.format_names import LOW_BIT_NAMES
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.pooling import PoolingSpec


def read_run_config(
    args: EngineArgs, model: ModelSpec, placement: Placement | None = None, has_files: bool = True
) -> RunConfig:
    """Without `has_files`, the model is only a shape."""
    if args.low_bit_model_path and not (model.stored and model.stored.is_ours):
        raise InputError(
            f"--low-bit-model-path {args.low_bit_model_path} is not a saved low-bit model. "
            "Give it as --model, and make one with --low-bit-save-path."
        )
    if args.users and args.max_num_seqs and args.users > args.max_num_seqs:
        raise InputError(f"--users {args.users} is more than --max-num-seqs {args.max_num_seqs}.")
    if args.n_cpu_moe and not any(model.experts):
        raise InputError(
            "--n-cpu-moe needs a mixture of experts, and this model is dense. "
            "--cpu-offload-gb keeps whole layers on the CPU."
        )
    if args.n_cpu_moe is not None and args.cpu_offload_gb is not None:
        raise InputError("--n-cpu-moe and --cpu-offload-gb both say how much to offload. Give one of them.")
    pooling = read_pooling(args.weights_source(), args.asked_runner) if has_files else None
    model = _as_pooling(model, pooling, args) if pooling else model
    placement = placement or PlannedPlacement(args)
    budget = placement.budget()
    limits = RequestedLimits(
        threads=placement.threads(budget),
        max_model_len=args.max_model_len,
        max_num_batched_tokens=args.max_num_batched_tokens,
        max_num_seqs=args.max_num_seqs,
        block_size=args.block_size,
        kv_blocks=args.num_gpu_blocks_override,
        users=args.users,
        parallel=args.parallel,
        swaps=args.preemption_mode == "swap" and not model.encoder,
        swap_bytes=None if args.swap_space is None else int(args.swap_space * GIB),
        max_queued_requests=args.max_queued_requests,
        state_snapshots=args.state_snapshots if args.enable_prefix_caching else 0,
        offload_bytes=None if args.cpu_offload_gb is None else int(args.cpu_offload_gb * GIB),
        cpu_moe_layers=args.n_cpu_moe if any(model.experts) else None,
        may_stream=args.op_offload,
        second_tier_bytes=0 if model.pools else _second_tier_bytes(args),
    )
    precision, traits = requested_precision(args, model), chosen_traits(args, budget.gpu)
    if args.kv_cache_dtype == "int16" and not traits.has_int16_cache:
        raise InputError("--kv-cache-dtype int16 is only for the CPU's own kernels. Use float16 here.")
    if traits.on_gpu and FAMILIES[model.family].overflows_float16:
        precision = replace(precision, low_bit_dtype="bfloat16")
    config = RunConfig(model, precision, limits, traits, budget, None, plain_tokenizer_bytes(args))
    config = replace(config, pooling=pooling)
    config = with_speculation(config, args, has_files)
    config = with_vision(config, args) if has_files else config
    adapters = read_adapters(args, model, has_files, takes_images=config.optional_vision is not None)
    config = replace(config, model=replace(config.model, adapters=adapters))
    if args.cpu_offload_gb and not (any(model.experts) or config.model.passes_only_hidden):
        raise InputError("--cpu-offload-gb cannot part layers that share a KV cache or per-layer embeddings.")
    return with_chosen_bits(with_stages(config))


def _as_pooling(model: ModelSpec, pooling: PoolingSpec, args: EngineArgs) -> ModelSpec:
    """An encoder reads a text in one step, which therefore bounds the context."""
    step = args.max_num_batched_tokens if model.encoder else None
    if step and step < (args.max_model_len or 0):
        raise InputError(
            f"An encoder reads a text in one step, so --max-num-batched-tokens {step} "
            f"cannot be less than --max-model-len {args.max_model_len}."
        )
    bounds = () if args.max_model_len else (pooling.max_tokens, step)
    return replace(model, pools=True, context_length=min(filter(None, (model.context_length, *bounds))))


def _second_tier_bytes(args: EngineArgs) -> int | None:
    if not args.enable_prefix_caching:
        return 0
    return None if args.kv_offloading_size is None else int(args.kv_offloading_size * GIB)


def plain_tokenizer_bytes(args: EngineArgs) -> int:
    is_named = args.tokenizer or args.model or args.low_bit_model_path
    return plain_file_bytes(args.tokenizer_source(), args.trust_remote_code) if is_named else 0


def requested_precision(args: EngineArgs, model: ModelSpec) -> RequestedPrecision:
    low_bit, named = args.load_in_low_bit, args.quantization
    if named == "gguf" and model.stored is None and args.weights_source().is_gguf:
        named = None  # as in vLLM, it may name the kind of file, whatever that holds
    if named in LOW_BIT_NAMES and (model.stored is None or model.stored.is_ours):
        low_bit = low_bit or LOW_BIT_NAMES[named]
    elif named is not None and (
        model.stored is None or named not in (model.stored.name, *model.stored.also_called)
    ):
        stored = model.stored.name if model.stored else "not quantized"
        raise InputError(f"--quantization {named} contradicts the checkpoint, which is {stored}.")
    return RequestedPrecision(low_bit, args.dtype, args.kv_cache_dtype, args.group_size)
