import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """Two small ones that give different replies."""
    folders = [tmp_path_factory.mktemp(name) for name in ("first", "second")]
    for folder, family in zip(folders, ("qwen2", "llama"), strict=True):
        write_checkpoint(folder, family, max_position_embeddings=1 << 16)
    return folders
