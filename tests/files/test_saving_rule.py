"""One rule for save_low_bit, --low-bit-save-path and quantize -o."""

import fcntl
import os
import signal
import subprocess
import sys

import pytest
import transformers

from tests.support.built_checkpoints import edit_tensors
from tests.support.servers import failed_start, serving
from tests.support.starting import configs_for, contents
from xpu_llm import InputError
from xpu_llm.cli.main import main
from xpu_llm.transformers import AutoModelForCausalLM

REFUSED = "holds another model.*--overwrite"
OLD_MODEL = {
    "config.json": '{"auto_map": {"AutoModel": "modeling_old.Old"}}',
    "modeling_old.py": "",
    "params.json": "{}",
    "consolidated.safetensors": "weights",
    "pytorch_model-00001-of-00002.bin": "weights",
    "model.safetensors.index.json": '{"weight_map": {"a": "part.safetensors"}}',
    "part.safetensors": "weights",
    "adapter_config.json": "{}",
    "preprocessor_config.json": "{}",
    "tekken.json": "{}",
    "chat_template.json": "{}",
    "additional_chat_templates/rag.jinja": "old",
}
OTHER_FILES = dict.fromkeys(
    ("README.md", "train.py", "training_args.bin", "imatrix.gguf", "original/config.json"), "mine"
)
KILLED_SAVE = """
import os, signal, sys, torch
from xpu_llm import optimize_model
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
optimize_model(torch.nn.Sequential(torch.nn.Linear(32, 32))).save_low_bit(sys.argv[1])
"""


def load(folder, low_bit="sym_int4"):
    return AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=low_bit)


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def model(original):
    return load(original)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.mark.parametrize(
    "name",
    [
        "consolidated.safetensors",
        "model.gguf",
        "model.pt",
        "config.json",
        "tokenizer.json",
        "chat_template.json",
    ],
)
def test_a_folder_with_any_file_of_another_model_is_left_alone(original, model, target, capsys, name):
    fill(target, {name: "{}"})
    with pytest.raises(InputError, match=REFUSED):
        model.save_low_bit(target)
    with pytest.raises(InputError, match=REFUSED):
        configs_for(f"{original} --load-in-low-bit sym_int4 --low-bit-save-path {target}")
    assert main(["quantize", str(original), "--load-in-low-bit", "sym_int4", "-o", str(target)]) == 2
    assert f"({name})" in capsys.readouterr().err
    assert contents(target) == {name: b"{}"}


def test_only_an_identical_save_may_follow(folder, model, target):
    model.save_low_bit(target)
    before, inode = contents(target), (target / "model.safetensors").stat().st_ino
    load(folder).save_low_bit(target)
    assert (target / "model.safetensors").stat().st_ino == inode
    other_format = load(folder, "nf4")
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].neg_())
    for other in (other_format, load(folder)):
        with pytest.raises(InputError, match=REFUSED):
            other.save_low_bit(target)
    assert contents(target) == before


def test_overwriting_removes_all_of_the_old_model_and_nothing_else(model, target, tmp_path):
    fill(target, OLD_MODEL | OTHER_FILES)
    model.save_low_bit(target, overwrite=True)
    model.save_low_bit(tmp_path / "expected")
    fill(tmp_path / "expected", OTHER_FILES)
    assert contents(target) == contents(tmp_path / "expected")


def test_overwriting_follows_no_link(model, target, tmp_path):
    fill(elsewhere := tmp_path / "elsewhere", OLD_MODEL)
    before = contents(elsewhere)
    target.mkdir()
    for path in elsewhere.iterdir():
        (target / path.name).symlink_to(path)
    model.save_low_bit(target, overwrite=True)
    assert contents(elsewhere) == before
    assert not any(path.is_symlink() for path in target.iterdir())


@pytest.mark.parametrize("is_first", [True, False])
def test_a_program_that_saves_the_tokenizer_too_can_run_again(folder, target, is_first):
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder, pad_token="a")
    steps = [tokenizer.save_pretrained, model.save_low_bit]
    for save in 2 * (steps if is_first else steps[::-1]):
        save(target)
    assert transformers.AutoTokenizer.from_pretrained(target).pad_token == "a"
    (target / "chat_template.jinja").write_text("another")
    with pytest.raises(InputError, match=REFUSED):
        model.save_low_bit(target)


@pytest.mark.parametrize("exists", [True, False])
def test_the_next_save_removes_what_a_killed_one_left(model, target, exists):
    fill(
        place := target if exists else target.parent,
        {".saving-mine/notes.txt": "", ".saving-open/model/a": ""},
    )
    fill(place, {".saving-killed/model/model.safetensors": "half"})
    running = os.open(place / ".saving-open", os.O_RDONLY)
    fcntl.flock(running, fcntl.LOCK_EX)
    model.save_low_bit(target)
    os.close(running)
    assert {path.name for path in place.glob(".saving-*")} == {".saving-mine", ".saving-open"}


def test_a_command_keeps_the_model_that_it_reads_and_saves_no_random_one(folder, target):
    for words, message in (
        (f"{folder} --overwrite", "read from there"),
        (f"{target} --load-format dummy", "random weights"),
    ):
        with pytest.raises(InputError, match=message):
            configs_for(f"{folder} --load-in-low-bit nf4 --low-bit-save-path {words}")


@pytest.mark.slow
def test_a_save_that_is_really_killed(model, target):
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, target]).returncode == -signal.SIGKILL
    assert list(target.parent.glob(".saving-*"))
    model.save_low_bit(target)
    assert not list(target.parent.rglob(".saving-*"))


@pytest.mark.slow
def test_the_commands_keep_a_calibrated_model_until_told_otherwise(folder, target, tmp_path):
    (folder / "chat_template.json").write_text('{"chat_template": "old"}')
    quantize = ["quantize", str(folder), "--load-in-low-bit", "sym_int4", "-o", str(target)]
    assert [main([*quantize, "--calibrate"]) for _ in range(2)] == [0, 0]
    before = contents(target)
    flags = folder, "--load-in-low-bit", "sym_int4", "--low-bit-save-path", target
    assert (main(quantize), failed_start(*flags)[0], contents(target)) == (2, 2, before)
    (folder / "chat_template.json").unlink()
    for more in (["--overwrite"], []):
        with serving(*flags, *more):
            assert contents(target).keys() == before.keys() - {"chat_template.json"}
    assert contents(target)["model.safetensors"] != before["model.safetensors"]
    before = contents(target)
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].neg_())
    assert (failed_start(*flags)[0], contents(target)) == (2, before)
