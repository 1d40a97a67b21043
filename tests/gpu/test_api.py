"""The Python API on the stand-in GPU, and on a real one if there is one."""

import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY
from tests.support.candidates import PRESENT_GPU
from tests.support.checkpoints import write_checkpoint
from tests.support.gpus import A770, B70, H100, StandIn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
    write_checkpoint(folder, "qwen2", tie_word_embeddings=True, **shape)
    return folder


def move(folder, env, kind, format, cpu_embedding, saved):
    arguments = map(str, (folder, kind, format, cpu_embedding, saved / "saved"))
    command = [sys.executable, "-m", "tests.gpu.move_to_gpu", *arguments]
    return subprocess.run(command, env=env, cwd=REPOSITORY, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("gpu", "kind", "format", "cpu_embedding"),
    [
        (A770, "xpu", "sym_int4", True),
        pytest.param(B70, "xpu", "asym_int5", False, marks=pytest.mark.slow),
        pytest.param(H100, "cuda", "nf4", False, marks=pytest.mark.slow),
        pytest.param(H100, "cuda", "rot4", False, marks=pytest.mark.slow),
    ],
)
def test_a_model_moves_runs_saves_and_comes_back(folder, tmp_path, gpu, kind, format, cpu_embedding):
    gpu = StandIn(tmp_path, gpu, kind=kind)
    result = move(folder, gpu.env, kind, format, cpu_embedding, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "self-check" not in result.stderr
    assert (gpu.take_notes()["int4"] > 0) == (format == "sym_int4")


@pytest.mark.slow
def test_a_token_outside_the_vocabulary_is_an_error_on_a_gpu(folder, tmp_path):
    program = (
        "import sys, torch; from xpu_llm.transformers import AutoModelForCausalLM as Auto\n"
        "model = Auto.from_pretrained(sys.argv[1], load_in_4bit=True).to('xpu')\n"
        "model.get_input_embeddings()(torch.tensor([1 << 20]).to('xpu'))"
    )
    command, env = [sys.executable, "-c", program, folder], StandIn(tmp_path, B70).env
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "Token id 1048576 is outside the vocabulary" in result.stderr


@pytest.mark.slow
def test_a_wrong_kernel_is_replaced(folder, tmp_path):
    gpu = StandIn(tmp_path, B70, kernel_faults={"*": "wrong"})
    result = move(folder, gpu.env, "xpu", "fp6", False, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Triton failed the self-check" in result.stderr


@pytest.mark.slow
def test_weights_that_would_not_fit_the_gpu_stay_where_they_are(folder, tmp_path):
    gpu = StandIn(tmp_path, B70 | {"total_memory": 50_000})
    result = move(folder, gpu.env, "xpu", "sym_int8", False, tmp_path)
    fitting = result.stderr.partition("These fit:")[2]
    assert ('load_in_low_bit="rot5"' in fitting, "sym_int8" in fitting) == (True, False)


@pytest.mark.skipif(PRESENT_GPU is None, reason="needs a GPU")
@pytest.mark.parametrize("format", ["rot4", "sym_int4", "asym_int5", "nf4", "fp8_e4m3", "bf16"])
def test_on_the_real_gpu(folder, tmp_path, format):
    result = move(folder, os.environ, PRESENT_GPU, format, format == "nf4", tmp_path)
    assert result.returncode == 0, result.stderr
