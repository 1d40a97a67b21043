import json
import shutil

import pytest

from tests.support.checkpoints import add_tokenizer, write_checkpoint
from tests.support.quantized import EVEN_SHAPE
from xpu_llm.cli.main import main


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("original"), tie_word_embeddings=True, **EVEN_SHAPE)
    return add_tokenizer(folder, chat_template="{{ messages[0].content }}")


@pytest.fixture
def folder(original, tmp_path):
    """A small model with a tied head, which the test may change."""
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def plan(capsys):
    """What `plan --json` prints, or else the exit status and the error."""

    def run(*words):
        capsys.readouterr()
        status = main(["plan", "--device", "cpu", "--json", *map(str, words)])
        output, error = capsys.readouterr()
        return json.loads(output) if status == 0 else (status, error)

    return run
