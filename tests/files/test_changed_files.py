"""Files that change under a run give the same weights or an error, never another model."""

import os
import shutil
import threading
from functools import partial

import pytest

from tests.support.built_checkpoints import edit_tensors
from tests.support.checkpoints import edit_json
from tests.support.gguf_files import Type, convert
from tests.support.servers import serving, wait_for
from tests.support.starting import configs_for, runner_for
from xpu_llm import InputError
from xpu_llm.launch.first_files import FirstFiles
from xpu_llm.transformers import AutoModelForCausalLM, auto

CHANGED = "was replaced or changed"
REQUEST = {"prompt": [5, 6, 7], "temperature": 0, "ignore_eos": True, "logprobs": 1}


def rewrite(path, offset=-9000):
    """One byte, in place, and with the file's old time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END)
        (byte,) = file.read(1)
        file.seek(offset, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace(path):
    rewrite(new := shutil.copyfile(path, path.with_name("new")))
    new.replace(path)


def cut_off(path):
    os.truncate(path, 10_000)


@pytest.mark.parametrize("change", [rewrite, replace, cut_off])
def test_a_change_during_a_load_is_an_error(folder, change):
    (config,), changes = configs_for(folder), [partial(change, folder / "model.safetensors")]
    with pytest.raises(InputError, match=f"model.safetensors {CHANGED}"):
        runner_for(config, lambda share: changes and changes.pop()())


def test_so_is_one_between_the_plan_and_the_load(original, folder, tmp_path):
    convert(folder, gguf := tmp_path / "model.gguf", lambda name: Type.F32)
    for words, change, name in (
        (folder, lambda: edit_json(folder / "config.json", rms_norm_eps=0.1), "config.json"),
        (gguf, lambda: rewrite(gguf), "model.gguf"),
        (
            f"{original} --speculative-config.model {folder}",
            lambda: replace(folder / "model.safetensors"),
            "",
        ),
    ):
        (config,) = configs_for(words)
        change()
        with pytest.raises(InputError, match=f"{name} {CHANGED}"):
            runner_for(config.draft or config)


def test_the_api_sees_a_change_during_its_load(folder, monkeypatch):
    def converting_late(*arguments, convert=auto.convert):
        rewrite(folder / "model.safetensors")
        return convert(*arguments)

    monkeypatch.setattr(auto, "convert", converting_late)
    with pytest.raises(InputError, match=CHANGED):
        AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)


@pytest.mark.parametrize("change", [rewrite, replace])
def test_only_the_same_bytes_do_for_a_restart(folder, change):

    (config,), weights = configs_for(folder), folder / "model.safetensors"
    (files := FirstFiles(config.stamps)).read()
    wait_for(lambda: "checksums" not in {thread.name for thread in threading.enumerate()})
    shutil.copyfile(weights, folder / "copy").replace(weights)
    config.stamps = files.stamps_now(config.stamps)
    assert runner_for(config).description
    change(weights)
    with pytest.raises(InputError, match=CHANGED):
        files.stamps_now(config.stamps)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-tp", 2)], ids=["one rank", "two"])
def test_a_server_restarts_on_a_copy_and_ends_on_another_model(folder, flags):
    weights = folder / "model.safetensors"
    with serving(folder, "--max-model-len", 64, *flags) as server:
        expected = server.http.post("/v1/completions", json=REQUEST).json()["choices"]
        shutil.copyfile(weights, folder / "copy").replace(weights)
        server.ranks[-1].kill()
        server.wait_for_log("The engine is back")
        assert server.http.post("/v1/completions", json=REQUEST).json()["choices"] == expected
        edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].neg_())
        server.ranks[-1].kill()
        assert server.process.wait(60) == 2
        assert f"model.safetensors {CHANGED}" in server.log.splitlines()[-1]
