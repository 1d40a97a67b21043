"""Drafts that a reply goes on as it did where its last tokens occurred before."""

from array import array
from collections.abc import Iterator, Sequence

from xpu_llm.engine.speculation.drafts import LOOKUP_PRIORS, Draft
from xpu_llm.spec.speculation import Speculation

_TOKEN_BYTES = array("i").itemsize
_LONG_MATCH = 17  # it has the best grade
_LEAST_ALIGNED = 4  # a shorter match does not show that the reply copies
_EDITED_GRADE = 3


def add_looked_up(draft: Draft, settings: Speculation, least_chance: float, least_first: float = 0) -> None:
    """It stops after the first token below `least_chance`, which is judged at no cost."""
    if not (draft.has_room and draft.chance > least_chance):
        return
    stats, (length, following) = draft.acceptance.lookup, _best_match(draft, settings)
    if not length or (not draft.tokens and stats.chance(_grade(length)) <= least_first):
        return
    for longer, (token, is_edited) in enumerate(following, length):
        grade = min(_grade(longer), _EDITED_GRADE) if is_edited else _grade(longer)
        if not (draft.has_room and draft.chance > least_chance and draft.add(token, stats, grade)):
            return


def _best_match(draft: Draft, settings: Speculation) -> tuple[int, Iterator[tuple[int, bool]]]:
    """Its length, and what follows it."""
    tokens, alignment = draft.request.tokens, draft.alignment
    if draft.tokens:
        tokens = array("i", tokens) + array("i", draft.tokens)
    run = alignment.run if not draft.tokens and alignment.catch_up(tokens) else 0
    if run >= max(_LONG_MATCH, settings.most_match):
        return run, alignment.following(tokens)
    after, length = longest_match(tokens, settings.least_match, settings.most_match)
    if run >= max(length, settings.least_match):
        return run, alignment.following(tokens)
    if length >= _LEAST_ALIGNED and not draft.tokens:
        alignment.start(after, len(tokens), length)
    return length, alignment.following(tokens, after)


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
