from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

PROSE = (
    "The lighthouse stood on a ledge of granite three miles from the nearest harbour. Its keeper climbed "
    "the stairs twice a night to wind the clockwork, and wrote the weather in a book that nobody read. In "
    "winter the supply boat often turned back, so he grew onions in barrels and learned to bake with sea "
    "water. When the lamp was finally wired to the mainland, he asked to stay on for one more season."
)


def slow(*values):
    """Parameters that run only with --all."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def quick_only(values, *quick):
    """`values` as parameters, of which only `quick` run without --all."""
    assert set(quick) <= set(values)
    return [*quick, *slow(*(value for value in values if value not in quick))]
