import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY

# It runs no module, such as pip, but notes that it was asked to.
NOTING_PYTHON = f"""#!/bin/sh
[ "$1" = -c ] && exec "{sys.executable}" "$@"
echo "$*" >>calls
"""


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


def test_the_kernels_are_built_once_whatever_extras_follow(tmp_path):
    for name in ("scripts", "xpu_llm/backends/cpu/csrc"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)
    for name in ("pyproject.toml", "CMakeLists.txt"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(NOTING_PYTHON)
    python.chmod(0o755)
    for command in (["run"], ["run"], ["setup", "test"], ["setup", "ray"], ["setup", "test"], ["run"]):
        subprocess.run([tmp_path / "scripts" / command[0], *command[1:]], cwd=tmp_path, check=True)
    installs = [line for line in (tmp_path / "calls").read_text().splitlines() if "pip install" in line]
    assert ["--editable" in line for line in installs] == [True, False, False]
    assert "pytest-xdist" in installs[1]
