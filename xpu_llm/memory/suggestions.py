"""Flags that would make a refused run fit. Each one is checked by planning it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from xpu_llm.memory.planner import Plan, Wish, plan
from xpu_llm.spec.formats import SYM_INT4, SYM_INT8
from xpu_llm.spec.sizes import MIB, ceil_div


@dataclass(frozen=True)
class Suggestion:
    flags: tuple[str, ...]
    cost: str


def suggestions(refused: Plan) -> list[Suggestion]:
    """For each kind of sacrifice the mildest that suffices, the cheapest kind first."""
    found = []
    for ladder in (
        _more_memory,
        _other_cache,
        _smaller_steps,
        _fewer_requests,
        _shorter_context,
        _fewer_bits,
    ):
        fitting = (suggestion for suggestion, wish in ladder(refused) if plan(wish).fits)
        if (mildest := next(fitting, None)) is not None:
            found.append(mildest)
    return found


_Ladder = Iterator[tuple[Suggestion, Wish]]


def _halvings(value: int, least: int) -> Iterator[int]:
    """Powers of two below `value`, the largest first."""
    return (1 << bit for bit in reversed(range((value - 1).bit_length())) if 1 << bit >= least)


def _limit(refused: Plan, field: str, flag: str, value: int, cost: str) -> tuple[Suggestion, Wish]:
    wish = refused.wish
    return Suggestion((flag, str(value)), cost), replace(wish, limits=replace(wish.limits, **{field: value}))


def _more_memory(refused: Plan) -> _Ladder:
    mebibytes = ceil_div(refused.peak_bytes, MIB)
    budget = replace(refused.wish.budget, limit_bytes=mebibytes * MIB)
    yield (
        Suggestion(("--memory-limit", f"{mebibytes}MiB"), "more memory"),
        replace(refused.wish, budget=budget),
    )


def _other_cache(refused: Plan) -> _Ladder:
    if refused.wish.limits.kv_blocks is not None:
        blocks = refused.limits.blocks_per_request
        yield _limit(
            refused, "kv_blocks", "--num-gpu-blocks-override", blocks, "a cache for one full request"
        )


def _smaller_steps(refused: Plan) -> _Ladder:
    for tokens in _halvings(refused.limits.max_num_batched_tokens, 16):
        yield _limit(refused, "max_num_batched_tokens", "--max-num-batched-tokens", tokens, "smaller steps")


def _fewer_requests(refused: Plan) -> _Ladder:
    for sequences in _halvings(refused.limits.max_num_seqs, 1):
        yield _limit(refused, "max_num_seqs", "--max-num-seqs", sequences, "fewer requests at once")


def _shorter_context(refused: Plan) -> _Ladder:
    for context in _halvings(refused.limits.max_model_len, 128):
        yield _limit(refused, "max_model_len", "--max-model-len", context, "shorter context")


def _fewer_bits(refused: Plan) -> _Ladder:
    for format in (SYM_INT8, SYM_INT4):
        if format.bits < refused.precision.layers.bits:
            wish = replace(refused.wish, precision=replace(refused.wish.precision, low_bit=format.name))
            yield Suggestion(("--load-in-low-bit", format.name), f"{format.bits}-bit weights"), wish
