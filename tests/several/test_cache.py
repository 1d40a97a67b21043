"""The cache of converted weights: what it spares, what it notices, and the size that it keeps."""

import errno
import os
import random
import shutil
from contextlib import contextmanager
from functools import partial

import pytest

from tests.several.test_switching import FOR_ONE, LONG, write_list
from tests.support import engines
from tests.support.checkpoints import write_checkpoint
from tests.support.completions import complete
from tests.support.families import MODELS, write_model
from tests.support.servers import serving
from xpu_llm.base.cache_file import CacheFile
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import GIB
from xpu_llm.base.weights_cache import WeightsCache
from xpu_llm.ipc.messages import EngineRequest, WorkerConfig
from xpu_llm.models import loader

REQUEST = EngineRequest(random.Random(0).choices(range(301), k=20), 3, top_logprobs=1, scores_prompt=True)
pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models[1], tmp_path / "model")


def reply(folder, format="sym_int4", size=GIB, on_demand=True):
    with pytest.MonkeyPatch.context() as patch:
        config = partial(WorkerConfig, weights_cache_bytes=size, caches_all_formats=on_demand)
        patch.setattr(engines, "WorkerConfig", config)
        return engines.run_requests(engines.make_engine(folder, format), [REQUEST])[0]


@contextmanager
def no_quantizing():
    def only_floats(stored, format, *others):
        assert format.group_size is None
        return encoded(stored, format, *others)

    encoded = loader._encoded
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "_encoded", only_floats)
        patch.delattr("xpu_llm.models.rotated_loader.RotatedRounding")
        yield


def files(cache):
    return {path.name: path.stat().st_ino for path in cache.glob("weights-*")}


def test_each_format_of_a_source_keeps_its_file_and_the_same_bits(folder, cache):
    formats = "sym_int4", "sym_int8", "nf4", "rot4"
    expected = [reply(folder, format, size=0) for format in formats]
    assert not cache.exists()
    assert [reply(folder, format) for format in formats] == expected
    written = files(cache)
    with no_quantizing():
        assert [reply(folder, format) for format in formats] == expected
    assert (files(cache), len(written)) == (written, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_family_gets_the_same_bits(tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    write_model(folder, name)
    first = reply(folder)
    with no_quantizing():
        assert reply(folder) == first


def test_nothing_is_kept_of_copies_or_of_a_model_that_stays(folder, cache):
    engines.make_engine(folder, "sym_int4", save_path=folder.with_name("saved"))
    reply(folder.with_name("saved"), None)
    reply(folder, "float16")
    reply(folder, on_demand=False)
    assert not files(cache)


def test_a_changed_source_replaces_all_its_files_though_its_size_and_time_are_the_same(folder, cache):
    before, _, old = reply(folder), reply(folder, "sym_int8"), files(cache)
    status = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2 // 8 * 8)
        file.write(bytes(4096))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert reply(folder) == reply(folder, size=0) != before
    assert (len(files(cache)), files(cache).keys() & old.keys()) == (1, set())


def test_nothing_is_kept_of_a_source_that_changed_while_it_was_read(folder, cache, monkeypatch):
    monkeypatch.setattr("xpu_llm.engine.runner.load_adapters", lambda *_: write_checkpoint(folder, "llama"))
    with pytest.raises(InputError, match="changed"):
        reply(folder)
    assert all(name.endswith(".partial") for name in files(cache))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[: len(data) // 2],
        lambda data: data[:24] + b"\xff" * 8 + data[32:],
        lambda data: bytes(len(data)),
    ],
)
def test_a_damaged_file_is_made_again(folder, cache, damage):
    first, (path,) = reply(folder), cache.iterdir()
    path.write_bytes(damage(sound := path.read_bytes()))
    assert reply(folder) == reply(folder) == first
    assert path.read_bytes() == sound


def test_too_little_room_costs_only_time(folder, cache, monkeypatch):
    def append(file, record):
        if len(file) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(file, record)

    first, real = reply(folder, size=1000), CacheFile.append
    monkeypatch.setattr(CacheFile, "append", append)
    assert (reply(folder), files(cache)) == (first, {})
    cache.rmdir()
    cache.touch()  # root could write to a read-only folder
    assert reply(folder) == first


def begun(source, size=1000, most_bytes=3500):
    file = (cache := WeightsCache(most_bytes, source, 1)).open("weights", None)
    if not file.is_open and cache.begin(file, file.bytes_for([size])):
        file.append(bytes(size))
    return file


def used(source, **sizes):
    (file := begun(source, **sizes)).finish()
    file.close()
    return file.path


def test_the_least_recently_used_go_and_no_file_of_anyone_else(cache, tmp_path):
    a, b, c = map(used, "abc")
    for age, path in enumerate((c, b, a)):
        os.utime(path, (100 - age, 100 - age))
    others = {cache / name for name in ("weights-mine", "notes.partial", f"{a.name}.bak", "kernels-0.json")}
    for path in (*others, tmp_path / "target"):
        path.write_bytes(bytes(9000))
    (link := cache / f"weights-{'0' * 16}-0").symlink_to(tmp_path / "target")
    used("a")
    d = used("d")
    assert not used("too large", size=4000).exists()
    assert set(cache.iterdir()) == {a, c, d, link, *others}
    used("d", most_bytes=1100)
    assert set(cache.iterdir()) == {d, link, *others}


def test_writers_share_the_size_and_what_a_killed_one_left_goes(cache):
    writing = begun("a", size=2000)
    assert writing.is_open
    assert not begun("a", size=10).is_open
    assert not used("b", size=2000).exists()
    assert [path.suffix for path in cache.iterdir()] == [".partial"]
    writing.close()
    b = used("b", size=2000)
    assert list(cache.iterdir()) == [b]


@pytest.mark.slow
def test_a_servers_models_switch_from_their_files(models, small_model, cache, tmp_path):
    entries = {name: {"model": models[0], "load-in-low-bit": name} for name in ("sym_int4", "sym_int8")}
    flags = *write_list(tmp_path / "list.yaml", small_model, **entries), *FOR_ONE
    with serving(*flags) as server:
        first, written = [complete(server, model=name, **LONG)[0] for name in entries], files(cache)
        assert [complete(server, model=name, **LONG)[0] for name in entries] == first
        assert (files(cache), len(written)) == (written, 2)
    shutil.rmtree(cache)
    with serving(*flags, "--weights-cache-size", 0) as server:
        assert [complete(server, model=name, **LONG)[0] for name in entries] == first
    assert not files(cache)
