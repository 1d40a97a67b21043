"""Which cards a load needs, and how many users a run holds at each context."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from xpu_llm.base.run import RequestedLimits, Split
from xpu_llm.memory.plan import Plan, Wish
from xpu_llm.memory.planner import GPU_STEP_TOKENS, largest, smallest_plan
from xpu_llm.quant.formats import FLOAT_DTYPES, SYM_INT4, SYM_INT8
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.devices import catalogue

_CARD_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_MOST_USERS = 4096


@dataclass(frozen=True)
class Option:
    device: str  # its name in the catalogue
    plan: Plan  # the smallest that holds the load

    @property
    def flags(self) -> list[str]:
        """With the user's own, these plan this option."""
        low_bit, limits = self.plan.wish.precision.low_bit, self.plan.limits
        values = {
            "--device": self.device,
            "--tensor-parallel-size": limits.split.tensor,
            "--load-in-low-bit": low_bit,
            "--max-model-len": limits.max_model_len,
            "--max-num-batched-tokens": limits.max_num_batched_tokens,
        }
        return [str(word) for flag, value in values.items() if value for word in (flag, value)]


def in_each_format(wish: Wish) -> list[Wish]:
    """The user's format first, then the usual ones with fewer or more bits."""
    if wish.model.stored is not None:
        return [wish]
    given = wish.precision.low_bit
    floats = given if given in FLOAT_DTYPES else None
    names = dict.fromkeys((given, floats, SYM_INT8.name, SYM_INT4.name))
    return [replace(wish, precision=replace(wish.precision, low_bit=name)) for name in names]


def options(wish: Wish, gpu_traits: BackendTraits) -> list[Option]:
    """For each card and format the fewest cards that do; the least memory in all comes first."""
    # Nobody should buy a card that fits only because the planner starved its steps.
    tokens = wish.limits.max_num_batched_tokens or max(GPU_STEP_TOKENS, wish.limits.users or 1)
    wish = replace(wish, limits=replace(wish.limits, max_num_batched_tokens=tokens))
    found = []
    for formatted in [wish] if wish.precision.low_bit else in_each_format(wish):
        counts = (count for count in _CARD_COUNTS if count <= wish.model.fewest_heads)
        splits = [wish.limits.split] if wish.limits.split.ranks > 1 else [Split(count) for count in counts]
        for name, card in catalogue().items():
            on_card = replace(
                formatted,
                traits=gpu_traits,
                budget=replace(wish.budget, available_bytes=None, card=card, cards=()),
            )
            plans = [
                smallest_plan(replace(on_card, limits=replace(wish.limits, split=split))) for split in splits
            ]
            if (at := bisect_left(plans, True, key=lambda plan: plan.fits)) < len(plans):
                found.append((splits[at].ranks * card.memory_bytes, Option(name, plans[at])))
    return [
        option for _, option in sorted(found, key=lambda pair: (pair[0], -pair[1].plan.precision.layers.bits))
    ]


def frontier(wish: Wish) -> Iterator[tuple[int, int]]:
    """(context, the most users who can each fill it), for contexts that double up to the model's."""
    longest = wish.model.context_length
    for context in (*(1 << bit for bit in range(9, 31) if 1 << bit < longest), longest):
        asked = replace(wish.limits, max_model_len=context, max_num_seqs=None, kv_blocks=None)

        def holds(users: int, asked: RequestedLimits = asked) -> bool:
            return smallest_plan(replace(wish, limits=replace(asked, users=users))).fits

        yield context, largest(0, _MOST_USERS, holds)
