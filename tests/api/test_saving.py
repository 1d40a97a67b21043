import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.lowbit import formats, logits, relative_error
from xpu_llm import InputError
from xpu_llm.cli.main import main
from xpu_llm.optimize import load_low_bit, low_memory_init
from xpu_llm.quant.formats import FORMATS
from xpu_llm.transformers import AutoModelForCausalLM

SAMPLES = Path(__file__).with_name("data")


def into_empty_model(folder):
    with low_memory_init():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto")
    return load_low_bit(model, folder)


OPENERS = [AutoModelForCausalLM.load_low_bit, AutoModelForCausalLM.from_pretrained, into_empty_model]


@pytest.fixture
def saved(llama, tmp_path):
    AutoModelForCausalLM.from_pretrained(llama, load_in_4bit=True).save_low_bit(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(
    "arguments",
    [
        *({"load_in_low_bit": name} for name in FORMATS),
        {"group_size": 128, "mixed_precision": False},
        {"modules_to_not_convert": ["lm_head", "v_proj"]},
        {"cpu_embedding": True, "torch_dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_logits_are_bit_identical(llama, tmp_path, arguments):
    model = AutoModelForCausalLM.from_pretrained(llama, load_in_4bit=True, **arguments)
    model.generation_config.temperature = 0.3
    model.save_low_bit(tmp_path)
    for opener in OPENERS:
        again = opener(tmp_path)
        assert torch.equal(logits(again), logits(model))
        assert (formats(again), again.generation_config.temperature) == (formats(model), 0.3)


def test_after_half_and_saved_over_itself(saved):
    model = AutoModelForCausalLM.load_low_bit(saved).half()
    (saved / "notes.txt").write_text("mine")
    model.save_pretrained(saved, overwrite=True)
    assert torch.equal(logits(AutoModelForCausalLM.load_low_bit(saved)), logits(model))
    assert {path.name for path in saved.iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes.txt",
    }


def test_the_first_format_version_still_opens():
    """The sample has a layer in each format. It and its logits must never be written again."""
    model = AutoModelForCausalLM.load_low_bit(SAMPLES / "saved-v1")
    expected = load_file(SAMPLES / "saved-v1-expected.safetensors")
    assert set(formats(model).values()) == {name for name, format in FORMATS.items() if not format.is_rotated}
    for name in formats(model):
        assert torch.equal(model.get_submodule(name).weight[:2].clone(), expected[name])
    assert relative_error(logits(model, expected["ids"]), expected["logits"]) < 0.03


@pytest.mark.parametrize("is_new", [True, False])
def test_a_failed_save_changes_nothing(llama, saved, monkeypatch, is_new):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in saved.parent.rglob("*")}

    before, model = contents(), AutoModelForCausalLM.from_pretrained(llama, load_in_low_bit="nf4")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        model.save_low_bit(saved.with_name("new") if is_new else saved, overwrite=True)
    assert contents() == before


def test_a_float_checkpoint_is_not_overwritten(llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(llama, tmp_path / "copy"), load_in_4bit=True)
    with pytest.raises(InputError, match="holds another model"):
        model.save_low_bit(tmp_path / "copy")
    with pytest.raises(InputError, match="is a file"):
        model.save_low_bit(tmp_path / "copy/config.json/inside")
    with pytest.raises(InputError, match="ordinary checkpoint"):
        AutoModelForCausalLM.load_low_bit(llama)


def cut_off(folder):
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-100])
    return "cut off.*save it again"


def newer_config(folder):
    described = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=described | {"format_version": 3, "format": "new"})
    return "format version 3.*Upgrade"


def newer_weights(folder):
    with safe_open(file := folder / "model.safetensors", "pt") as opened:
        metadata = opened.metadata()
    save_file(
        {name: t.clone() for name, t in load_file(file).items()}, file, metadata | {"format_version": "3"}
    )
    return "format version 3.*Upgrade"


def from_ipex_llm(folder):
    edit_json(folder / "config.json", quantization_config=None, bigdl_transformers_low_bit="sym_int4")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    return "saved by ipex-llm.*original float model"


def from_ipex_llms_optimize_model(folder):
    for path in folder.iterdir():
        path.unlink()
    (folder / "bigdl_config.json").write_text('{"bigdl_transformers_low_bit": "sym_int4"}')
    return "saved by ipex-llm.*original float model"


@pytest.mark.parametrize(
    "spoil", [cut_off, newer_config, newer_weights, from_ipex_llm, from_ipex_llms_optimize_model]
)
def test_what_cannot_be_opened_says_what_it_is_and_what_to_do(saved, spoil, capsys):
    model, message = into_empty_model(saved), spoil(saved)
    for opener in (*OPENERS[:2], lambda folder: load_low_bit(model, folder)):
        with pytest.raises(InputError, match=message):
            opener(saved)
    if spoil not in (cut_off, newer_weights):  # a plan reads no weights
        assert main(["plan", str(saved), "--device", "cpu"]) == 2
        assert message.split(".*")[0] in capsys.readouterr().err


def test_another_models_file_or_format_is_refused(saved, tmp_path):
    other = write_checkpoint(tmp_path / "other", intermediate_size=64)
    with pytest.raises(InputError, match="shape"):
        load_low_bit(other, saved)
    assert not formats(other)
    with pytest.raises(InputError, match="another model"):
        load_low_bit(write_checkpoint(tmp_path / "deeper", num_hidden_layers=3), saved)
    with pytest.raises(InputError, match="saved in sym_int4"):
        AutoModelForCausalLM.from_pretrained(saved, load_in_low_bit="nf4")
