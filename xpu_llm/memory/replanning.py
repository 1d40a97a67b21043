"""The plan for a restart, by when another program may have taken some of the memory."""

from dataclasses import replace

from xpu_llm.memory import reserves
from xpu_llm.memory.budget import Budget
from xpu_llm.memory.buffer import Lifetime
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.planner import plan

# More than a first plan may take, so that an ordinary change in what is free changes nothing.
_MOST_SHARE_KEPT = 0.95


def plan_restart(first: Plan, now: Budget, holds_second_tier: bool = False) -> Plan:
    """The first plan if it still fits. Otherwise the cache shrinks, and only then the other open settings.

    `now` is measured with the server process running and the engine gone.
    """
    server = first.server_buffers
    if now.uses_ray and not now.resources:
        server.append(reserves.of_ray(first.limits.parallel.ranks, has_server=True, owns_cluster=True))
    held_bytes = sum(buffer.bytes for buffer in server if buffer.lifetime is Lifetime.RUN)
    held_bytes += first.second_tier_bytes if holds_second_tier else 0
    resources = (
        replace(s, available_bytes=s.available_bytes + held_bytes * s.has_server) for s in now.resources
    )
    now = replace(now, available_bytes=(now.available_bytes or 0) + held_bytes, resources=tuple(resources))
    if first.config.budget.taken_bytes:  # what is free now may be another model's, once that is loaded
        now = replace(now, limit_bytes=first.config.budget.host_bytes)
    # An MTP head that the first plan left out has no files in the workers' configs.
    optional_mtp = first.config.model.mtp_layers if first.config.may_draft else ()
    # The server goes on taking the images that it took.
    config = replace(first.config, budget=now, optional_mtp=optional_mtp, optional_vision=None)
    again = replace(first, config=config)
    fits_gpu = now.is_one_memory or again.fits_device
    if fits_gpu and again.host.peak_bytes <= _MOST_SHARE_KEPT * (again.budget.available_bytes or 0):
        # On a cluster the ranks may have other GPUs now.
        return again if now.resources and again.fits else first
    as_before = replace(
        config.limits,
        max_model_len=first.limits.max_model_len,
        max_num_seqs=first.limits.max_num_seqs,
        max_num_batched_tokens=first.limits.max_num_batched_tokens,
    )
    smaller_cache = plan(replace(config, limits=as_before))
    return smaller_cache if smaller_cache.fits else plan(config)
