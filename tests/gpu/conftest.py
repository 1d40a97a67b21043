import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import serving


@pytest.fixture(scope="session")
def model(small_model, tmp_path_factory):
    """Flags for a random model in 4 bits, with widths that oneDNN takes."""
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "qwen2", hidden_size=64, intermediate_size=96, num_attention_heads=4)
    return folder, "--tokenizer", small_model, "--load-in-low-bit", "sym_int4", "--max-num-seqs", 2


@pytest.fixture(scope="session")
def reference(model):
    with serving(*model, "--backend", "reference") as server:
        yield server
