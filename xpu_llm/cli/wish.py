"""From flags to the run that they describe. `serve` and `plan` agree because both come here."""

from argparse import Namespace
from dataclasses import replace

from xpu_llm.cli.flags import LOW_BIT_NAMES
from xpu_llm.memory.plan import DEFAULT_UTILIZATION, Budget, Wish
from xpu_llm.spec.backends import GPU, backend_traits
from xpu_llm.spec.devices import GPU_KINDS, Card, find_card
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.formats import RequestedPrecision
from xpu_llm.spec.host import available_memory_bytes, usable_cores
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.present_cards import present_card
from xpu_llm.spec.run import RequestedLimits, Split
from xpu_llm.spec.sizes import GIB


def model_name(options: Namespace) -> str:
    if not options.model:
        raise InputError("Name a model, as in --model HuggingFaceTB/SmolLM2-1.7B-Instruct.")
    return str(options.model)


def backend_name(options: Namespace) -> str:
    return str(options.backend or "cpu")


def names_cpu(options: Namespace) -> bool:
    return options.device is None or options.device.lower() in ("auto", "cpu")


def read_wish(options: Namespace, model: ModelSpec) -> Wish:
    limits = RequestedLimits(
        threads=options.threads or usable_cores(),
        max_model_len=options.max_model_len,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_num_seqs=options.max_num_seqs,
        block_size=options.block_size,
        kv_blocks=options.num_gpu_blocks_override,
        users=options.users,
        split=Split(options.tensor_parallel_size, options.pipeline_parallel_size),
        swaps=options.preemption_mode == "swap",
        swap_bytes=None if options.swap_space is None else int(options.swap_space * GIB),
        max_queued_requests=options.max_queued_requests,
    )
    if limits.users and limits.max_num_seqs and limits.users > limits.max_num_seqs:
        raise InputError(f"--users {limits.users} is more than --max-num-seqs {limits.max_num_seqs}.")
    card, is_here = _card(options, limits.split.ranks)
    budget = Budget(
        available_memory_bytes() if is_here else None,
        options.memory_limit,
        card,
        options.gpu_memory_utilization or DEFAULT_UTILIZATION,
    )
    traits = backend_traits(backend_name(options)) if card is None else GPU
    return Wish(model, requested_precision(options, model), limits, traits, budget)


def requested_precision(options: Namespace, model: ModelSpec) -> RequestedPrecision:
    low_bit, named = options.load_in_low_bit, options.quantization
    if model.stored_format is None and (named is None or named in LOW_BIT_NAMES):
        low_bit = low_bit or LOW_BIT_NAMES.get(named)
    elif named is not None and (model.stored_format is None or named != model.stored_format.name):
        stored = model.stored_format.name if model.stored_format else "not quantized"
        raise InputError(f"--quantization {named} contradicts the checkpoint, which is {stored}.")
    return RequestedPrecision(low_bit, options.dtype, options.kv_cache_dtype, options.group_size)


def _card(options: Namespace, count: int) -> tuple[Card | None, bool]:
    """The card if there is one, and whether the run is on this machine."""
    name, is_here = (options.device or "auto").lower(), False
    if options.card_memory and name in ("auto", *GPU_KINDS):
        card = Card("the described card", "xpu" if name == "auto" else name, options.card_memory)
    elif names_cpu(options):
        if options.card_memory or options.card_bandwidth:
            raise InputError(
                "--card-memory and --card-bandwidth describe a card. On the CPU, use --memory-limit."
            )
        return None, True
    elif is_here := name in GPU_KINDS:
        card = present_card(name, count)
    else:
        card = find_card(options.device)
    speed = options.card_bandwidth * 1e9 if options.card_bandwidth else card.bytes_per_second
    return replace(
        card, memory_bytes=options.card_memory or card.memory_bytes, bytes_per_second=speed
    ), is_here
