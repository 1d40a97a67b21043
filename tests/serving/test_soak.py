import re
import subprocess
import sys

import pytest

from tests.support import REPOSITORY


@pytest.mark.slow
def test_a_short_soak():
    # Long enough that the first quarter, with which memory is compared, has a restart in it.
    command = [sys.executable, REPOSITORY / "scripts/soak.py", "--minutes", "2", "--fault-seconds", "15"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"whole [1-9].* cut 0, changed 0.*\n[1-9]\d* recoveries", result.stdout)
