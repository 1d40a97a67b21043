import pytest
import torch

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_checkpoint(folder, tie_word_embeddings=True, eos_token_id=None, pad_token_id=0)
    return folder
