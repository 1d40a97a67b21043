import pytest

from scripts.clients.shared import SERVE
from tests.support import SMALL_MODEL
from tests.support.servers import serving


@pytest.fixture(scope="session")
def server():
    flags = "--dtype float32 --max-model-len 1024 --reasoning-parser qwen3"
    with serving(SMALL_MODEL, *flags.split(), command=SERVE) as server:
        yield server
        assert "Traceback" not in server.log
