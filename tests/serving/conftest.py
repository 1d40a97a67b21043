import pytest

from tests.support import SMALL_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.faults import Faults
from tests.support.servers import serving


@pytest.fixture(scope="session")
def server():
    flags = ["--load-in-low-bit", "sym_int4", "--served-model-name", "smol", "--max-model-len", 1024]
    with serving("--model", SMALL_MODEL, *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def tiny(small_model, tmp_path_factory):
    """Flags for a random model that starts fast, and serves one very long request at a time."""
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder, "qwen2", max_position_embeddings=1 << 19)
    return folder, "--tokenizer", small_model, "--max-num-seqs", 1


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)
