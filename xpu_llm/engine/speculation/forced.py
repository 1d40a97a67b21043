"""Drafts the text that a grammar forces. The model still chooses how that is cut into tokens.

It is read off the masks. llguidance can tell it too, but walks to the end of that text however long it is.
"""

from collections.abc import Mapping

from xpu_llm.engine.speculation.drafts import Draft

_MOST_ALLOWED = 48  # tokens; a text has about one for each of its first bytes
_AT_ITS_END, _WITHIN, _ONLY = range(3)  # the grades


def add_forced(draft: Draft, least_chance: float, least_first: float) -> None:
    if (grammar := draft.grammar) is None:
        return
    stats = draft.acceptance.forced
    while draft.has_room and (found := forced_token(grammar.few_allowed(_MOST_ALLOWED))):
        token, grade = found
        is_likely = draft.chance * stats.chance(grade) > max(least_chance, 0 if draft.tokens else least_first)
        if not (is_likely and draft.add(token, stats, grade)):
            return


def forced_token(allowed: Mapping[int, bytes]) -> tuple[int, int] | None:
    """The longest token whose text comes next whichever is chosen, and its grade."""
    texts = allowed.values()
    for token in sorted(allowed, key=lambda token: -len(allowed[token])):
        text = allowed[token]
        if all(text.startswith(other) for other in texts):
            return token, _ONLY if len(allowed) == 1 else _WITHIN
        if all(text.startswith(other) or other.startswith(text) for other in texts):
            return token, _AT_ITS_END
    return None
