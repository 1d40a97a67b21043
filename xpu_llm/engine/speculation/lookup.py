"""Drafts that a reply goes on as it did where its last tokens occurred before."""

from array import array
from collections.abc import Sequence
from itertools import cycle

from xpu_llm.engine.speculation.drafts import LOOKUP_PRIORS, Draft
from xpu_llm.spec.speculation import Speculation

_TOKEN_BYTES = array("i").itemsize
_LONG_MATCH = 17  # it has the best grade


def add_looked_up(draft: Draft, settings: Speculation, least_chance: float, least_first: float = 0) -> None:
    """It stops after the first token below `least_chance`, which is judged at no cost."""
    if not (draft.has_room and draft.chance > least_chance):
        return
    tokens, stats = draft.request.tokens, draft.acceptance.lookup
    if draft.tokens:
        tokens = array("i", tokens) + array("i", draft.tokens)
    after, length = longest_match(tokens, settings.least_match, settings.most_match)
    if not length or (not draft.tokens and stats.chance(_grade(length)) <= least_first):
        return
    # A match may overlap the end, as in a list that repeats itself.
    for longer, at in enumerate(cycle(range(after, len(tokens))), length):
        if not (
            draft.has_room and draft.chance > least_chance and draft.add(tokens[at], stats, _grade(longer))
        ):
            return


def _grade(length: int) -> int:
    return min((length - 1).bit_length(), len(LOOKUP_PRIORS) - 1)


def longest_match(tokens: Sequence[int], least: int, most: int) -> tuple[int, int]:
    """Where an earlier occurrence of the last tokens ends, and its length; (0, 0) if there is none.

    It is the latest of the longest, with `most` tokens being as good as more. Searching bytes needs no
    index, and takes microseconds for thousands of tokens.
    """
    text = array("i", tokens).tobytes()
    found, wanted, end = (0, 0), least, len(text) - _TOKEN_BYTES
    while (
        wanted <= min(most, len(tokens))
        and (start := text.rfind(text[-wanted * _TOKEN_BYTES :], 0, end)) >= 0
    ):
        end = start + wanted * _TOKEN_BYTES - 1
        if start % _TOKEN_BYTES == 0:
            after = start // _TOKEN_BYTES + wanted
            while (
                wanted < min(after, max(most, _LONG_MATCH))
                and tokens[after - wanted - 1] == tokens[-wanted - 1]
            ):
                wanted += 1
            found, wanted = (after, wanted), wanted + 1
    return found
