import pytest

from tests.support.mtp import write_trained


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return write_trained(tmp_path_factory.mktemp("trained"))
