import pytest

from tests.support.servers import serving

KEY = "open sesame"


@pytest.fixture(scope="package")
def server(small_model):
    flags = ("--served-model-name", "small", "--load-in-low-bit", "sym_int8", "--max-model-len", 2048)
    with serving(small_model, *flags, "--api-key", KEY) as server:
        server.key = KEY
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server
