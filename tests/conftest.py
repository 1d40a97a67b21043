import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import settings

from tests.support import SMALL_MODEL
from tests.support.hub import stand_in_hub
from xpu_llm.backends.interface import settle_vector_math
from xpu_llm.checkpoint.source import ModelSource

if not (torch.xpu.is_available() or torch.cuda.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

settle_vector_math()  # tests make rotary tables without a backend

# A shell starts background requests with SIGINT ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Tests leave nothing in the user's cache folder but the models that they download."""
    os.environ.setdefault("HF_HOME", HF_HOME)
    os.environ["XDG_CACHE_HOME"] = folder = tempfile.mkdtemp(prefix="xpu-llm-cache-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder of the test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/xpu-llm"


@pytest.fixture
def hub(tmp_path_factory):
    with stand_in_hub(tmp_path_factory.mktemp("hub-cache")) as stand_in:
        yield stand_in


@pytest.fixture(scope="session")
def small_model() -> Path:
    """SmolLM2-135M-Instruct's folder in the download cache."""
    source = ModelSource(SMALL_MODEL)
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        source.require(name)
    return source.weight_files()[0].parent
