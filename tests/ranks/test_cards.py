"""Several stand-in cards: which collectives carry their activations, and how layers are shared out."""

import json
import subprocess
import sys

import pytest

from tests.gpu.conftest import model, reference  # noqa: F401 (fixtures)
from tests.gpu.test_serving import GREEDY, SMALL_STEPS, assert_agrees
from tests.support.cards import A770, B70, H100, StandIn
from tests.support.plans import write_config
from tests.support.servers import serving
from xpu_llm.base.sizes import GIB

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("collectives", "ccl", "split", "chosen", "warning"),
    [
        ({"xccl": "corrupts"}, None, "-tp", "gloo", "xccl failed its check on rank 1: its sums are wrong"),
        ({"xccl": None}, "2.8.0", "-tp", "xccl", None),
        ({"xccl": None, "ccl": None}, "2.13.0+xpu", "-pp", "ccl", None),
        ({"xccl": None, "ccl": "raises"}, "2.13.0", "-tp", "xccl", "ccl failed its check"),
        ({"xccl": "corrupts"}, None, "-pp", "gloo", "it changes what it carries"),
        ({"xccl": "hangs"}, None, "-tp", "gloo", "while it checked the cards' collectives"),
        ({}, None, "-tp", "gloo", "no collectives for xpu"),
        ({"nccl": None}, None, "-tp", "nccl", None),
    ],
)
def test_the_choice_of_collectives(model, reference, tmp_path, collectives, ccl, split, chosen, warning):  # noqa: F811
    kind, cards = ("cuda", (H100, H100)) if "nccl" in collectives else ("xpu", (A770, A770))
    card = StandIn(tmp_path, *cards, kind=kind, collectives=collectives)
    if ccl:
        card.install_ccl(ccl)
    patience = 5 if "hangs" in collectives.values() else 60
    with serving(
        *model, *card.flags, *SMALL_STEPS, split, 2, "--step-timeout", patience, env=card.env
    ) as server:
        notes = card.take_notes()
        assert notes["card 0"] == notes["card 1"] > 0
        assert_agrees(server, reference, GREEDY)
        notes = card.take_notes()
        assert f"2 ranks linked by {chosen}" in server.log
        assert {name for name in collectives if notes[name]} == {chosen} - {"gloo"}
        assert notes["graph"] > 0
        assert ("through main memory" in server.log) == (chosen == "gloo")
        assert warning in server.log if warning else "Warning" not in server.log


def test_a_pipeline_over_unequal_cards_fits_where_even_shares_would_not(tmp_path):
    small, large = A770 | {"total_memory": 6 * GIB}, B70 | {"total_memory": 16 * GIB}
    card, config = StandIn(tmp_path, small, large), write_config(tmp_path, "Qwen2.5-7B-Instruct")
    command = [
        sys.executable,
        "-c",
        "import xpu_llm.cli.main as m; exit(m.main())",
        "plan",
        config,
        *card.flags,
    ]
    done = subprocess.run([*command, "-pp", "2", "--json"], env=card.env, capture_output=True, text=True)
    first, second = (plan := json.loads(done.stdout))["ranks"]
    assert plan["fits"]
    assert first["weights_bytes"] + second["weights_bytes"] > 2 * 6 * GIB
    assert first["peak_bytes"] <= 0.9 * 6 * GIB < second["peak_bytes"] <= 0.9 * 16 * GIB
