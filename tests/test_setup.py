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
# It has the torch of $HELD, and reaches only PyPI.
PYTHON_BEHIND_A_FIREWALL = """#!/bin/sh
[ "$1" = -c ] && echo "$HELD" && exit
case "$*" in *+cpu* | *+xpu*) exit 1 ;; esac
echo "$*" >>calls
"""


def copy_build_inputs(folder):
    for name in ("scripts", "xpu_llm/backends/cpu/csrc"):
        shutil.copytree(REPOSITORY / name, folder / name)
    for name in ("pyproject.toml", "CMakeLists.txt"):
        shutil.copy(REPOSITORY / name, folder)


@pytest.mark.parametrize(
    ("variable", "advice"), [("CXX", "apt install g++"), ("PYTHON", "apt install python3")]
)
def test_a_missing_tool_is_named_with_what_to_install(tmp_path, variable, advice):
    copy_build_inputs(tmp_path)
    env = os.environ | {variable: str(tmp_path / "missing")}
    result = subprocess.run([tmp_path / "scripts/run"], capture_output=True, text=True, env=env)
    assert (result.returncode, advice in result.stderr) == (2, True), result.stderr


def test_the_kernels_are_built_once_whatever_extras_follow(tmp_path):
    copy_build_inputs(tmp_path)
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(NOTING_PYTHON)
    python.chmod(0o755)
    for command in (["run"], ["run"], ["setup", "test"], ["setup", "ray"], ["setup", "test"], ["run"]):
        subprocess.run([tmp_path / "scripts" / command[0], *command[1:]], cwd=tmp_path, check=True)
    installs = [line for line in (tmp_path / "calls").read_text().splitlines() if "pip install" in line]
    assert ["--editable" in line for line in installs] == [True, False, False]
    assert "pytest-xdist" in installs[1]


@pytest.mark.parametrize(
    ("held", "wanted", "status", "takes_pypis"),
    [
        ("", "cpu", 0, True),
        ("", "xpu", 1, False),
        ("2.13.0+cpu", "xpu", 1, False),
        ("2.13.0+cpu", "cuda", 0, True),
        ("2.13.0+xpu", "xpu", 0, False),
    ],
)
def test_the_cuda_build_never_stands_in_for_the_xpu_one(tmp_path, held, wanted, status, takes_pypis):
    (python := tmp_path / "python").write_text(PYTHON_BEHIND_A_FIREWALL)
    python.chmod(0o755)
    env = os.environ | {"HELD": held, "XPU_LLM_TORCH": wanted}
    result = subprocess.run([REPOSITORY / "scripts/install-torch", python], cwd=tmp_path, env=env)
    assert (result.returncode, (tmp_path / "calls").exists()) == (status, takes_pypis)
