"""Towers in llama.cpp's mmproj files, and how one is found for a model."""

import functools
import shutil
from dataclasses import replace

import gguf
import pytest
import torch

from tests.support.families import write_model
from tests.support.gguf_files import Type, convert
from tests.support.mmproj import write_mmproj
from tests.support.towers import LoneTower, found_in, relative_error
from tests.support.vision import VISION_MODELS, random_pixels, write_vision_model
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.vision import find_vision
from xpu_llm.spec.vision import MRope

FAMILIES = "idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_moe", "mistral3"
PATCHES = 216


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        beside = VISION_MODELS[name]["beside"]
        # Whole blocks of Q8_0, and a third layer, which the names of the projector's matrices count on.
        wide = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
        tower = {key: wide.get(key, value) for key, value in beside["vision_config"].items()}
        write_vision_model(
            folder := tmp_path_factory.mktemp(name), name, beside=beside | {"vision_config": tower}
        )
        return folder

    return write


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    @functools.cache
    def write(name):
        write_model(folder := tmp_path_factory.mktemp(name), name)
        convert(folder, folder / "text.gguf")
        return folder / "text.gguf"

    return write


def shape_of(model, mmproj=None):
    """Without the numbers that a file rounds to float32."""
    return replace(found_in(model, mmproj).spec, mean=(), std=())


def rows_of(model, **options):
    tower = LoneTower(model, PATCHES, **options)
    size = tower.spec.patch_size * tower.spec.merge
    is_square = tower.spec.family in ("idefics3", "gemma3")
    return tower.encode(random_pixels(32, 32) if is_square else random_pixels(6 * size, 4 * size))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_gives_what_its_checkpoint_does(written, tmp_path, name):
    expected = rows_of(folder := written(name))
    for kind, tolerance in {Type.F32: 1e-5, Type.F16: 5e-3, Type.BF16: 5e-2, Type.Q8_0: 0.1}.items():
        path = write_mmproj(folder, tmp_path / f"{kind.name}.gguf", kind)
        assert relative_error(rows_of(folder, mmproj=path), expected) < tolerance
    assert shape_of(folder, path) == shape_of(folder)


def test_q8_0_keeps_its_values(written, tmp_path):
    path = write_mmproj(folder := written("idefics3"), tmp_path / "mmproj.gguf", Type.Q8_0)
    tower = LoneTower(folder, PATCHES, backend="reference", format="sym_int4", mmproj=path)
    stored = next(t.data for t in gguf.GGUFReader(path).tensors if t.name == "v.blk.1.ffn_down.weight")
    assert tower.tensors["vision.blocks.down"][1, : stored.size].numpy().tobytes() == stored.tobytes()


def test_older_files_have_two_names_swapped(written, tmp_path):
    def swap(settings, tensors):
        for name in [name for name in tensors if "ffn_up" in name]:
            other = name.replace("ffn_up", "ffn_down")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    path = write_mmproj(folder := written("gemma3"), tmp_path / "mmproj.gguf", edit=swap)
    assert relative_error(rows_of(folder, mmproj=path), rows_of(folder)) < 1e-5


def test_the_file_beside_a_model_is_found(written, text_model, tmp_path):
    model = shutil.copy(text_model("llama"), tmp_path / "Small-Q4_K_M.gguf")
    assert found_in(model) is None
    for kind in (Type.Q8_0, Type.F32, Type.F16, Type.BF16):
        write_mmproj(written("idefics3"), tmp_path / f"mmproj-{kind.name}.gguf", kind)
    for named in (model, tmp_path, f"{tmp_path}:Q4_K_M"):
        assert found_in(named).mmproj[1] == "mmproj-F16.gguf"
    assert shape_of(model) == replace(shape_of(written("idefics3")), image_token=None)
    assert relative_error(rows_of(model, mmproj="mmproj-F32.gguf"), rows_of(written("idefics3"))) < 1e-5
    assert found_in(model).stamps(ModelSource(str(model))).keys() == {str(tmp_path / "mmproj-F16.gguf")}


def test_a_folder_of_many_models(written, text_model, tmp_path):
    for name in ("SmolLM-Q8_0", "SmolVLM-Q8_0"):
        shutil.copy(text_model("llama"), tmp_path / f"{name}.gguf")
    shutil.copy(text_model("gemma3"), tmp_path / "gemma-3-Q4_0.gguf")
    write_mmproj(written("idefics3"), tmp_path / "mmproj-SmolVLM-Q8_0.gguf", Type.Q8_0)
    assert found_in(tmp_path / "SmolLM-Q8_0.gguf") is None
    write_mmproj(written("gemma3"), tmp_path / "mmproj-model-f16.gguf", Type.F16)
    assert found_in(tmp_path / "SmolVLM-Q8_0.gguf").spec.family == "idefics3"
    assert found_in(tmp_path / "gemma-3-Q4_0.gguf").spec.spans == "whole"
    with pytest.raises(InputError, match=r"mmproj-model-f16\.gguf is for another model"):
        found_in(tmp_path / "SmolLM-Q8_0.gguf")


def test_rotary_sections_come_from_the_text_models_file(written, text_model, tmp_path):
    path = write_mmproj(written("qwen3_vl"), tmp_path / "mmproj.gguf")
    with pytest.raises(InputError, match="no rotary sections for images"):
        found_in(text_model("qwen3"), path)
    sections = {"qwen3.rope.dimension_sections": [6, 5, 5, 0]}
    convert(text_model("qwen3").parent, tmp_path / "text.gguf", settings=sections)
    assert found_in(tmp_path / "text.gguf").spec.mrope == MRope((6, 5, 5), is_interleaved=True)


def test_on_the_hub_only_headers_are_read_until_the_files_are_wanted(written, text_model, tmp_path, hub):
    (tmp_path / "Q4_0").mkdir()
    shutil.copy(text_model("llama"), tmp_path / "Q4_0" / "small-Q4_0.gguf")
    path = write_mmproj(written("idefics3"), tmp_path / "mmproj-F16.gguf", Type.F16)
    hub.publish("owner/gguf", tmp_path)
    model = describe(source := ModelSource("owner/gguf:Q4_0")).model
    found = find_vision(source, model, None)
    assert find_vision(source, model, "owner/gguf/mmproj-F16.gguf").spec == found.spec
    assert not any(name.endswith(".gguf") for name in hub.downloads())
    described, (held,) = found.files(source)
    assert described == held
    assert held.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s, t: s.update({"clip.projector_type": "ldp"}), "the projector ldp, which is not supported"),
        (lambda s, t: s.update({"clip.vision.block_count": 1 << 30}), r"lacks the tensor v\.blk\.\d+\.ln1"),
        (
            lambda s, t: s.update({"clip.vision.image_std": [1.0, 0.0, 1.0]}),
            "image_std must be without zeros",
        ),
        (lambda s, t: s.pop("clip.vision.patch_size"), r"has no clip\.vision\.patch_size"),
        (lambda s, t: t.pop("v.patch_embd.weight"), "holds no vision tower"),
        (lambda s, t: t.pop("v.blk.1.attn_k.bias"), r"lacks the tensor v\.blk\.1\.attn_k\.bias"),
        (lambda s, t: t.update({"v.post_ln.bias": torch.ones(5)}), r"post_ln\.bias .* is F32 \[5\]"),
        (lambda s, t: t.update({"mm.model.fc.weight": torch.ones(80, 256)}), "for a hidden size of 80"),
    ],
)
def test_faulty_files_are_named(written, tmp_path, edit, message):
    path = write_mmproj(folder := written("idefics3"), tmp_path / "mmproj.gguf", edit=edit)
    with pytest.raises(InputError, match=message):
        LoneTower(folder, PATCHES, mmproj=path)


def test_what_is_no_mmproj_is_named(written, text_model, tmp_path):
    whole = write_mmproj(folder := written("idefics3"), tmp_path / "whole.gguf").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[:-1000])
    messages = {
        tmp_path / "cut.gguf": "cut off or damaged",
        tmp_path / "absent.gguf": "does not exist",
        text_model("llama"): "is no mmproj file",
        folder: "must name a GGUF file",
    }
    for path, message in messages.items():
        with pytest.raises(InputError, match=message):
            found_in(folder, path)
