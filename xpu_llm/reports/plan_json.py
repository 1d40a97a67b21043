"""A plan as JSON. docs/planning.md promises these keys."""

from collections.abc import Sequence
from typing import Any

from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.speed import Speed, estimate
from xpu_llm.memory.suggestions import Suggestion
from xpu_llm.memory.usage import Usage
from xpu_llm.reports.report import gaps, largest_allocation, mtp_bytes, snapshots, vision_bytes

_JSON_KEYS = {
    Kind.WEIGHTS: "weights_bytes",
    Kind.KV_CACHE: "kv_cache_bytes",
    Kind.STATE: "recurrent_state_bytes",
    Kind.ACTIVATIONS: "activations_bytes",
    Kind.SWAP: "swap_bytes",
}


def as_json(plan: Plan, found: Sequence[Suggestion]) -> dict[str, Any]:
    budget, limits = plan.budget, plan.limits
    return {
        "fits": plan.fits,
        "device": budget.gpu.name if budget.gpu else "cpu",
        "format": plan.precision.name,
        "per_device": _usage_json(plan.device, plan.allocation_cap) | {"budget_bytes": budget.device_bytes},
        "host": _usage_json(plan.host, None) | {"budget_bytes": budget.host_bytes},
        "ranks": sorted(
            (
                {"rank": rank} | _usage_json(usage, plan.allocation_cap)
                for s, usage in plan.by_shard.items()
                for rank in s.ranks
            ),
            key=lambda entry: entry["rank"],
        ),
        "kv_bytes_per_token": plan.kv_bytes_per_token,
        "kv_tokens": limits.kv_tokens,
        "state_snapshots": snapshots(plan),
        "second_tier": {
            "bytes": plan.second_tier_bytes,
            "tokens": plan.second_tier.tokens,
            "states": plan.second_tier.states,
        },
        "mtp_bytes": mtp_bytes(plan),
        "images": {
            "bytes": vision_bytes(plan),
            "per_prompt": limits.images.per_prompt if limits.images else 0,
            "max_pixels": limits.images.most_pixels if limits.images else 0,
            "left_out_because": plan.config.why_no_images,
        },
        "full_length_requests": plan.full_length_requests,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "offload": {
            "bytes": plan.offloaded_bytes,
            "experts": sum(limits.parallel.offload.experts),
            "layers": len(limits.parallel.offload.layers),
            "streams": limits.parallel.offload.streams,
        },
        **speed_json(estimate(plan)),
        "unsupported_by_serve": gaps(plan),
        "suggestions": [
            {"flags": s.flags, "cost": s.cost, "max_model_len": s.max_model_len, **speed_json(s.speed)}
            for s in found
        ],
    }


def speed_json(speed: Speed | None) -> dict[str, Any]:
    return {
        "estimated_tokens_per_second": speed and speed.tokens_per_second,
        "estimated_time_to_first_token_seconds": speed and speed.first_token_seconds,
    }


def _usage_json(usage: Usage, cap: int | None) -> dict[str, Any]:
    """The second tier is among the reserves here, since programs add these keys up."""
    tier = {Kind.SECOND_TIER.value: size} if (size := usage.by_kind[Kind.SECOND_TIER]) else {}
    return {key: usage.by_kind[kind] for kind, key in _JSON_KEYS.items()} | {
        "reserve_bytes": usage.by_kind[Kind.RESERVE] + size,
        "peak_bytes": usage.peak_bytes,
        "loading_peak_bytes": usage.loading_bytes,
        "largest_allocation_bytes": largest_allocation(usage, cap),
        "reserves": usage.reserves | tier,
    }
