import pytest

from tests.support import SMALL_MODEL
from tests.support.servers import serving


@pytest.fixture(scope="session")
def server():
    flags = ["--load-in-low-bit", "sym_int4", "--served-model-name", "smol", "--max-model-len", 1024]
    with serving("--model", SMALL_MODEL, *flags) as server:
        yield server
        assert "Traceback" not in server.log
