"""The plan for a restart, by when another program may have taken some of the memory."""

from dataclasses import replace

from xpu_llm.memory import reserves
from xpu_llm.memory.buffer import Lifetime
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.planner import plan
from xpu_llm.spec.devices import Card

# More than a first plan may take, so that an ordinary change in what is free changes nothing.
_MOST_SHARE_KEPT = 0.95


def plan_restart(first: Plan, available_bytes: int, card: Card | None = None) -> Plan:
    """The first plan if it still fits. Otherwise the cache shrinks, and only then the other open settings.

    The memory and the card are measured with the server process running and the engine gone.
    """
    server = reserves.of_server(first.wish.model, first.limits)
    available_bytes += sum(buffer.bytes for buffer in server if buffer.lifetime is Lifetime.RUN)
    wish = replace(first.wish, budget=replace(first.wish.budget, available_bytes=available_bytes, card=card))
    fits_card = card is None or card.integrated or replace(first, wish=wish).fits_device
    if fits_card and first.host.peak_bytes <= _MOST_SHARE_KEPT * available_bytes:
        return first
    as_before = replace(
        wish.limits,
        max_model_len=first.limits.max_model_len,
        max_num_seqs=first.limits.max_num_seqs,
        max_num_batched_tokens=first.limits.max_num_batched_tokens,
    )
    smaller_cache = plan(replace(wish, limits=as_before))
    return smaller_cache if smaller_cache.fits else plan(wish)
