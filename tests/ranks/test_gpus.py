"""Several stand-in GPUs: which collectives carry their activations, and how layers are shared out."""

import json
import subprocess
import sys

import pytest

from tests.gpu.conftest import model, reference  # noqa: F401 (fixtures)
from tests.gpu.test_serving import GREEDY, SMALL_STEPS, assert_agrees
from tests.support.gpus import A770, B70, H100, StandIn
from tests.support.plans import write_config
from tests.support.servers import serving
from xpu_llm.base.sizes import GIB

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("collectives", "ccl", "parallel", "chosen", "warning"),
    [
        ({"xccl": "corrupts"}, None, "-tp", "gloo", "xccl failed its check on rank 1: its sums are wrong"),
        ({"xccl": None}, "2.8.0", "-tp", "xccl", None),
        ({"xccl": None, "ccl": None}, "2.13.0+xpu", "-pp", "ccl", None),
        ({"xccl": None, "ccl": "raises"}, "2.13.0", "-tp", "xccl", "ccl failed its check"),
        ({"xccl": "corrupts"}, None, "-pp", "gloo", "it changes what it carries"),
        ({"xccl": "hangs"}, None, "-tp", "gloo", "while it checked the GPUs' collectives"),
        ({}, None, "-tp", "gloo", "no collectives for xpu"),
        ({"nccl": None}, None, "-tp", "nccl", None),
    ],
)
def test_the_choice_of_collectives(model, reference, tmp_path, collectives, ccl, parallel, chosen, warning):  # noqa: F811
    kind, gpus = ("cuda", (H100, H100)) if "nccl" in collectives else ("xpu", (A770, A770))
    gpu = StandIn(tmp_path, *gpus, kind=kind, collectives=collectives)
    if ccl:
        gpu.install_ccl(ccl)
    patience = 5 if "hangs" in collectives.values() else 60
    with serving(
        *model, *gpu.flags, *SMALL_STEPS, parallel, 2, "--step-timeout", patience, env=gpu.env
    ) as server:
        notes = gpu.take_notes()
        assert notes["GPU 0"] == notes["GPU 1"] > 0
        assert_agrees(server, reference, GREEDY)
        notes = gpu.take_notes()
        assert f"2 ranks linked by {chosen}" in server.log
        assert {name for name in collectives if notes[name]} == {chosen} - {"gloo"}
        assert notes["graph"] > 0
        assert ("through main memory" in server.log) == (chosen == "gloo")
        assert warning in server.log if warning else "Warning" not in server.log


def test_a_pipeline_over_unequal_gpus_fits_where_even_shares_would_not(tmp_path):
    small, large = A770 | {"total_memory": 6 * GIB}, B70 | {"total_memory": 16 * GIB}
    gpu, config = StandIn(tmp_path, small, large), write_config(tmp_path, "Qwen2.5-7B-Instruct")
    command = [
        sys.executable,
        "-c",
        "import xpu_llm.cli.main as m; exit(m.main())",
        "plan",
        config,
        *gpu.flags,
    ]
    done = subprocess.run([*command, "-pp", "2", "--json"], env=gpu.env, capture_output=True, text=True)
    first, second = (plan := json.loads(done.stdout))["ranks"]
    assert plan["fits"]
    assert first["weights_bytes"] + second["weights_bytes"] > 2 * 6 * GIB
    assert first["peak_bytes"] <= 0.9 * 6 * GIB < second["peak_bytes"] <= 0.9 * 16 * GIB
