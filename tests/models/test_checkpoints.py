import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import make_engine, run_requests
from xpu_llm.base.errors import InputError
from xpu_llm.ipc.messages import EngineRequest

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    return tmp_path


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def reply(folder):
    return run_requests(make_engine(folder), [EngineRequest([5, 6, 7], 4, top_logprobs=0)])[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update(
            {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6).double()}
        ),
        lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({"lm_head.weight": tensors.pop(EMBEDDING)}),
    ],
    ids=["extra tensor", "tied head stored", "only the head stored"],
)
def test_harmless_differences_load_as_the_same_model(folder, change):
    expected = reply(folder)
    rewrite(folder, change)
    assert reply(folder) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks the tensor {UP}"),
        (lambda tensors: tensors.update({UP: torch.zeros(72, 100)}), rf"{UP}.*\[72, 100\].*\[100, 72\]"),
        (lambda tensors: tensors.update({UP: torch.zeros(100, 72).char()}), f"{UP}.*I8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(InputError, match=message):
        make_engine(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "cut off"),
        (lambda data: data[:20], "cut off"),
        (lambda data: b"", "cut off"),
        (
            lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
            "Git LFS pointer",
        ),
    ],
)
def test_a_damaged_file_is_named(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"model.safetensors is.* {message}"):
        make_engine(folder)


def test_a_missing_shard_is_named(tmp_path):
    write_checkpoint(tmp_path, shard_size="60KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(InputError, match=shard.name):
        make_engine(tmp_path)
