import os
import subprocess
from importlib.metadata import files

import pytest

from tests.support import REPOSITORY
from tests.support.checkpoints import write_checkpoint
from tests.support.opencl import present_card


class Layer:
    """tests/support/opencl_layer.cpp, for the processes that get `env`."""

    def __init__(self, library, folder):
        self._folder = folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("OCL_ICD")}
        self.env |= {"OPENCL_LAYERS": str(library), "LAYER_FOLDER": str(folder)}

    def ask(self, request, text=""):
        (self._folder / request).write_text(text)

    def take(self, notes):
        lines = (path := self._folder / notes).read_text().splitlines()
        path.unlink()
        return lines

    def pose_as_arc(self):
        self.ask("pose")
        runtime = next(file for file in files("intel-opencl-rt") if file.name == "libintelocl.so")
        self.env["OCL_ICD_VENDORS"] = str(runtime.locate())
        self.forget_binaries()

    def forget_binaries(self):
        self.env["XDG_CACHE_HOME"] = str(self._folder / "cache")


@pytest.fixture(scope="session")
def layer_library(tmp_path_factory):
    present_card()
    library, source = (
        tmp_path_factory.mktemp("layer") / "layer.so",
        REPOSITORY / "tests/support/opencl_layer.cpp",
    )
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", source, "-o", library]
    if (built := subprocess.run(command, capture_output=True, text=True)).returncode:
        is_missing = "cl_layer.h: No such" in built.stderr and not os.environ.get("CI")
        (pytest.skip if is_missing else pytest.fail)(f"needs apt install opencl-c-headers: {built.stderr}")
    return library


@pytest.fixture
def layer(layer_library, tmp_path):
    return Layer(layer_library, tmp_path)


@pytest.fixture(scope="session")
def tiny(small_model, tmp_path_factory):
    """Flags for a random model in 4 bits, with steps so small that it needs few kernels."""
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(
        folder, "qwen2", hidden_size=64, intermediate_size=96, num_attention_heads=2, num_key_value_heads=2
    )
    sizes = "--max-num-seqs", 1, "--max-num-batched-tokens", 1, "--max-model-len", 64
    return folder, "--tokenizer", small_model, "--load-in-low-bit", "sym_int4", *sizes
