"""A plan in words."""

import shlex
from collections.abc import Sequence

from xpu_llm.base.sizes import format_bytes
from xpu_llm.checkpoint.stored_layout import conversions
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.images import image_reserves
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.speed import Speed
from xpu_llm.memory.splits import Splits
from xpu_llm.memory.suggestions import Suggestion
from xpu_llm.memory.table import DRAFT_PREFIX
from xpu_llm.memory.usage import Usage
from xpu_llm.spec.devices import DISPLAY_BYTES
from xpu_llm.spec.support import engine_gaps
from xpu_llm.spec.weights import model_weights


def verdict(plan: Plan, name: str) -> str:
    run = f"{name} in {plan.precision.name}"
    limits, need = plan.limits, format_bytes(plan.device.peak_bytes)
    if plan.fits:
        return f"Fits: {run} takes {need} {_where(plan)}."
    if not plan.fits_device:
        return f"Refused: {run} needs {need} {_where(plan)}."
    if not plan.fits_host:
        return f"Refused: {run} needs {format_bytes(plan.host.peak_bytes)} {_on_host(plan)}."
    if not plan.holds_its_users:
        return (
            f"Refused: a KV cache of {limits.kv_tokens} tokens with --max-num-seqs {limits.max_num_seqs} "
            f"cannot hold {_requests(plan.config.limits.users or 1)} of {limits.max_model_len} tokens."
        )
    assert plan.allocation_cap is not None
    return (
        f"Refused: a step of {run} needs {format_bytes(plan.largest_indivisible_bytes)} in one piece, "
        f"and the GPU allocates at most {format_bytes(plan.allocation_cap)}."
    )


def breakdown(usage: Usage) -> str:
    return "   ".join(f"{kind.value} {format_bytes(size)}" for kind, size in usage.by_kind.items() if size)


def capacity(plan: Plan) -> str:
    limits, requests = plan.limits, plan.full_length_requests
    if plan.config.model.encoder:
        step = limits.max_num_batched_tokens
        return f"A step reads {step} tokens, of up to {limits.max_model_len} in each text."
    more = f", or up to {limits.max_num_seqs} shorter ones" if requests < limits.max_num_seqs else ""
    reuse = f" {count} state snapshots serve prefix reuse." if (count := snapshots(plan)) else ""
    return (
        f"The KV cache holds {limits.kv_tokens} tokens: "
        f"{_requests(requests)} of {limits.max_model_len} tokens{more}.{reuse}"
    )


def snapshots(plan: Plan) -> int:
    return plan.limits.state_snapshots if plan.device.by_kind[Kind.STATE] else 0


def chosen_flags(plan: Plan) -> list[str]:
    """The settings that the user left open, as the planner chose them."""
    names = ("max_model_len", "max_num_seqs", "max_num_batched_tokens")
    chosen = [name for name in names if getattr(plan.config.limits, name) is None]
    return [
        word for name in chosen for word in (f"--{name.replace('_', '-')}", str(getattr(plan.limits, name)))
    ]


def choices(plan: Plan) -> list[str]:
    lines = [f"Chosen: {' '.join(flags)}"] if (flags := chosen_flags(plan)) else []
    lines += _chosen_bits(plan)
    if (
        plan.config.limits.max_model_len is None
        and plan.limits.max_model_len < plan.config.model.context_length
    ):
        lines.append(
            f"The model allows a context of {plan.config.model.context_length} tokens, given the memory."
        )
    lines += split(plan)
    if any(gpu.is_free_assumed for gpu in plan.config.budget.gpus):
        kept = format_bytes(DISPLAY_BYTES)
        lines.append(
            f"The GPU drives a display, and its driver does not say what is free. {kept} is left for that."
        )
    if draft := plan.config.draft:
        table = next(iter(plan.tables.values()))
        size = sum(b.bytes * (len(b.layers) or 1) for b in table if b.name.startswith(DRAFT_PREFIX))
        lines.append(
            f"The draft model in {draft.precision.name} takes {format_bytes(size)}, with its KV cache."
        )
    lines += [*_mtp(plan), *_images(plan)]
    if size := plan.second_tier_bytes:
        states = f" and {count} recurrent states" if (count := plan.second_tier.states) else ""
        lines.append(
            f"The prefix cache's second tier holds {plan.second_tier.tokens} tokens{states} "
            f"in {format_bytes(size)} of main memory."
        )
    if converted := conversions(
        plan.config.model, (layer for shard in plan.tables for layer in shard.layers)
    ):
        lines.append(
            f"No kernel takes some weights as stored, so they are held wider: {'; '.join(converted)}."
        )
    return lines


def _mtp(plan: Plan) -> list[str]:
    if plan.config.model.mtp_layers:
        return [f"The MTP head drafts tokens, and takes {format_bytes(mtp_bytes(plan))} with its KV cache."]
    if plan.config.optional_mtp:
        return ["""There is no room for the MTP head. --speculative-config '{"method": "mtp"}' makes some."""]
    return []


def _images(plan: Plan) -> list[str]:
    if (images := plan.limits.images) is None:
        return [f"Only text is served: {why}."] if (why := plan.config.why_no_images) else []
    return [
        f"A prompt takes up to {images.per_prompt} images, of at most {images.most_pixels} pixels. "
        f"That takes {format_bytes(vision_bytes(plan))}, which --language-model-only gives back."
    ]


def vision_bytes(plan: Plan) -> int:
    """Over all processes."""
    return sum(buffer.bytes for buffer in image_reserves(plan.limits)) + sum(
        buffer.bytes * len(shard.ranks)
        for shard, table in plan.tables.items()
        for buffer in table
        if buffer.name.startswith(("vision.", "step.images"))
    )


def mtp_bytes(plan: Plan) -> int:
    """Over all ranks."""
    own = len(plan.config.model.layers)
    return sum(
        buffer.bytes * len(shard.ranks) * sum(layer >= own for layer in buffer.layers)
        for shard, table in plan.tables.items()
        for buffer in table
        if not buffer.name.startswith(DRAFT_PREFIX)
    )


def _chosen_bits(plan: Plan) -> list[str]:
    """The mean, and then for each kind of matrix the bits that its layers have."""
    if not plan.precision.chosen:
        return []
    chosen, bits, weights = {(layer, name) for layer, name, _ in plan.precision.chosen}, 0, 0
    by_name: dict[str, list[str]] = {}
    for weight in model_weights(plan.config.model, plan.precision):
        if (weight.layer, weight.name) in chosen and weight.format:
            by_name.setdefault(weight.name, []).append(str(weight.format.bits))
            bits += 8 * weight.format.matrix_bytes(weight.held_rows, weight.columns)
            weights += weight.held_rows * weight.columns
    width = max(map(len, by_name))
    return [
        f"auto chose {bits / weights:.2f} bits a weight. Layer by layer, from rot3 to rot6 and sym_int8:",
        *(f"  {name:{width}}  {''.join(digits)}" for name, digits in by_name.items()),
    ]


def split(plan: Plan) -> list[str]:
    """Which layers and experts are where."""
    parallel, model, lines = plan.limits.parallel, plan.config.model, []
    if parallel.stage_layers and plan.config.budget.gpu:
        gpus = (
            plan.config.budget.of_rank(rank, parallel.ranks).gpu
            for rank in range(0, parallel.ranks, parallel.tensor)
        )
        stages = (f"{n} on {gpu.name}" for n, gpu in zip(parallel.stage_layers, gpus, strict=True) if gpu)
        lines.append(f"Layers: {', '.join(stages)}.")
    offload, size = parallel.offload, format_bytes(plan.offloaded_bytes)
    if offload.layers:
        lines.append(
            f"Offload: the CPU computes {len(offload.layers)} of {len(model.layers)} layers ({size})."
        )
    elif offload:
        lines.append(
            f"Offload: {sum(offload.experts)} of {sum(model.experts)} experts ({size}), "
            f"in {sum(map(bool, offload.experts))} layers, stay in main memory for the CPU."
        )
    return lines


def speed_words(speed: Speed) -> str:
    return (
        f"{rounded(speed.tokens_per_second)} tokens/s, first token in {rounded(speed.first_token_seconds)} s"
    )


def rounded(estimate: float) -> str:
    return f"{estimate:.0f}" if estimate >= 10 else f"{float(f'{estimate:.2g}'):g}"


def way_out(refused: Plan, found: Sequence[Suggestion]) -> list[str]:
    lines = (
        [f"That is with the smallest open settings: {' '.join(flags)}"]
        if (flags := chosen_flags(refused))
        else []
    )
    lines += split(refused)
    if (
        (local := refused.config.budget.local_bytes)
        and Splits(refused.config).is_open
        and not refused.limits.parallel.offload
        and not refused.fits_device
    ):
        lines.append(
            f"Offloading experts would take more main memory than the {format_bytes(local)} that this "
            "machine has available. --host-memory describes another."
        )
    if not found:
        return [
            *lines,
            "No setting makes it fit. Free some memory, or take a smaller model or a larger device.",
        ]
    lines.append("These fit:")
    width = min(48, max(len(shlex.join(suggestion.flags)) for suggestion in found))
    for suggestion in found:
        speed = f", {speed_words(suggestion.speed)}" if suggestion.speed else ""
        leaves = f"a context of {suggestion.max_model_len}{speed}"
        lines.append(f"  {shlex.join(suggestion.flags):<{width}}    {suggestion.cost}; {leaves}")
    return lines


def gaps(plan: Plan) -> list[str]:
    """What `serve` lacks to run this plan."""
    lacking = []
    if (cap := plan.allocation_cap) and plan.needs_cutting:
        lacking.append(f"one layer's KV cache above the GPU's {format_bytes(cap)} for an allocation")
    return [*lacking, *dict.fromkeys(engine_gaps(plan.config.model))]


def largest_allocation(usage: Usage, cap: int | None) -> int:
    """What is above the GPU's cap is cut to it, if it can be cut."""
    cut = min(usage.largest_allocation_bytes, cap or usage.largest_allocation_bytes)
    return max(cut, usage.largest_indivisible_bytes)


def _requests(count: int) -> str:
    return "1 request" if count == 1 else f"{count} requests"


def _on_host(plan: Plan) -> str:
    budget = plan.budget
    assert budget.host_bytes is not None
    offer = format_bytes(budget.host_bytes)
    if budget.taken_bytes:
        whole = format_bytes(budget.host_bytes + budget.taken_bytes)
        return f"of main memory, where the other models' tokenizers and queues leave {offer} of {whole}"
    if budget.available_bytes is None or budget.host_bytes == budget.limit_bytes:
        return f"of main memory, where --memory-limit allows {offer}"
    available = format_bytes(budget.available_bytes)
    if budget.is_host_described:
        return f"of main memory, where the machine offers {offer} (of --host-memory {available})"
    machine = (
        "the fullest machine"
        if len({resource.machine for resource in budget.resources}) > 1
        else "this machine"
    )
    other = "; --host-memory describes another" if budget.local_bytes else ""
    return f"of main memory, where {machine} offers {offer} (of {available} available{other})"


def _where(plan: Plan) -> str:
    budget, ranks = plan.budget, plan.limits.parallel.ranks
    if budget.gpu is None or budget.device_bytes == budget.host_bytes:
        return _on_host(plan)
    gpu = budget.gpu.name if ranks == 1 else f"the fullest of {ranks} {budget.gpu.name}"
    if len({other.name for other in budget.gpus}) > 1:
        gpu = f"{budget.gpu.name}, the fullest of {ranks} GPUs"
    share = "what is free" if budget.device_bytes == budget.gpu.free_bytes else f"{budget.utilization:.0%}"
    offer = f"{format_bytes(budget.device_bytes)} ({share} of {format_bytes(budget.gpu.memory_bytes)})"
    return f"on {gpu}, which offers {offer}"
