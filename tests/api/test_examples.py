import subprocess
import sys

import pytest

from tests.support import REPOSITORY, SMALL_MODEL, slow


@pytest.mark.parametrize("name", ["generate.py", *slow("save_and_load.py", "batch.py")])
def test_an_example_answers(name, tmp_path):
    command = [sys.executable, REPOSITORY / "examples" / name, SMALL_MODEL]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    assert "Traceback" not in result.stderr
