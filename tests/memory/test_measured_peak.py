import subprocess
import sys

import pytest

from tests.support import REPOSITORY, slow


@pytest.mark.parametrize(
    "models",
    [["135M"], *slow(["135M", "135M", "windowed", "experts", "hybrid"])],
    ids=["dense", "every kind"],
)
def test_the_peak_is_within_the_plan_and_close_to_it(small_model, models):
    command = [sys.executable, REPOSITORY / "scripts/memory_check.py", "--count", str(len(models))]
    result = subprocess.run([*command, "--models", *models], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("% |") == len(models)
