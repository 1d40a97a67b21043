"""The committed tree, installed the ways that users install it."""

import subprocess
import sys

import pytest

from tests.support import REPOSITORY, SMALL_MODEL
from tests.support.servers import serving

pytestmark = pytest.mark.slow


def run(*words):
    subprocess.run(list(map(str, words)), check=True)


def answer(server, model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    return (
        server.client.chat.completions.create(model=model, messages=messages, temperature=0)
        .choices[0]
        .message.content
    )


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    pip = (python, "-m", "pip", "-q")
    run(REPOSITORY / "scripts/install-torch", python)
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY)
    for requirement in (*tmp_path.glob("xpu_llm-*.whl"), f"git+file://{REPOSITORY}"):
        run(*pip, "install", requirement)
        command = (python, "-m", "xpu_llm.serve")
        with serving(SMALL_MODEL, "--load-in-low-bit", "sym_int4", command=command, cwd=tmp_path) as server:
            assert "Paris" in answer(server, SMALL_MODEL)
            assert "What fits?" in server.http.get("/").text
            for file in (REPOSITORY / "xpu_llm/serving/page/static").iterdir():
                assert server.http.get(f"/page/static/{file.name}").content == file.read_bytes()
            assert "<em>a</em>" in server.http.post("/page/markdown", json={"text": "*a*"}).json()["tail"]
        run(*pip, "uninstall", "--yes", "xpu-llm")


def test_the_run_script_in_a_clean_clone(tmp_path):
    run("git", "clone", "--quiet", REPOSITORY, tmp_path / "a clone")
    with serving(command=[tmp_path / "a clone/scripts/run"], cwd=tmp_path, start_seconds=1800) as server:
        assert "1.7B-Instruct in rot4" in server.log
        assert "curl" in server.log
        assert "Paris" in answer(server, server.client.models.list().data[0].id)
