"""Drafts that a reply goes on as it did where its last tokens occurred before."""

from array import array
from collections.abc import Sequence

from xpu_llm.engine.speculation.drafts import Draft, DraftBudget
from xpu_llm.spec.speculation import Speculation

_TOKEN_BYTES = array("i").itemsize
_LONG_MATCH = 17  # it has the best grade


class PromptLookup:
    # A grade is for matches of 1, 2, up to 4, up to 8, up to 16, and more tokens.
    priors: Sequence[float] = (0.2, 0.42, 0.58, 0.75, 0.9, 0.97)

    def __init__(self, settings: Speculation) -> None:
        self._settings = settings

    def fill(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        least_chance, best_grade = budget.least_chance, len(self.priors) - 1
        for draft in drafts:
            tokens = draft.request.tokens
            after, length = longest_match(tokens, self._settings.least_match, self._settings.most_match)
            while length and len(draft.tokens) < draft.most and draft.chance > least_chance:
                # A match may overlap the end, as in a list that repeats itself.
                token = tokens[after + len(draft.tokens) % (len(tokens) - after)]
                draft.add(token, min((length - 1).bit_length(), best_grade))
                length += 1

    def drop(self, request_id: int) -> None:
        pass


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
