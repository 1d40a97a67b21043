import os
import shutil
import subprocess

import pytest

from tests.support import REPOSITORY


@pytest.mark.parametrize(
    ("variable", "advice"), [("CXX", "apt install g++"), ("PYTHON", "apt install python3")]
)
def test_a_missing_tool_is_named_with_what_to_install(tmp_path, variable, advice):
    for name in ("scripts", "xpu_llm/backends/cpu/csrc"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)
    for name in ("pyproject.toml", "CMakeLists.txt"):
        shutil.copy(REPOSITORY / name, tmp_path)
    env = os.environ | {variable: str(tmp_path / "missing")}
    result = subprocess.run([tmp_path / "scripts/run"], capture_output=True, text=True, env=env)
    assert (result.returncode, advice in result.stderr) == (2, True), result.stderr
