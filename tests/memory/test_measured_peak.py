import subprocess
import sys

from tests.support import REPOSITORY


def test_the_peak_is_within_the_plan_and_close_to_it(small_model):
    command = [sys.executable, REPOSITORY / "scripts/memory_check.py", "--models", "135M", "--count", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| 135M |") == 2
