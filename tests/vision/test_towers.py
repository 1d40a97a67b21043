"""Each family's tower against transformers' own image features."""

import functools
import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, linked_copy
from tests.support.families import write_model
from tests.support.towers import LoneTower, found_in, relative_error
from tests.support.vision import IMAGE_TOKEN, VISION_MODELS, image_features, random_pixels, write_vision_model
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.spec.vision import MRope, VisionSpec

# In tokens. The largest fills the buffers, and Qwen2.5-VL's windows of 4 end within it on both sides.
SHAPES = (6, 9), (2, 1), (7, 2), (1, 13), (4, 4)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        return (folder := tmp_path_factory.mktemp(name)), write_vision_model(folder, name)

    return write


def images_for(model, spec, shapes=SHAPES):
    if spec.family in ("idefics3", "gemma3"):
        side = model.config.vision_config.image_size
        return [random_pixels(side, side, seed) for seed in range(2)]
    size = spec.patch_size * spec.merge
    return [random_pixels(width * size, height * size) for width, height in shapes]


def lone_tower(folder, tokens=6 * 9, **options):
    return LoneTower(folder, tokens * found_in(folder).spec.token_patches, **options)


def assert_agrees(tower, model, shapes=SHAPES):
    for pixels in images_for(model, tower.spec, shapes):
        torch.testing.assert_close(tower.encode(pixels), image_features(model, pixels), atol=2e-4, rtol=0)


def rewritten(folder, target, change):
    """A copy with other tensors."""
    tensors = change(load_file(folder / "model.safetensors"))
    (linked_copy(folder, target) / "model.safetensors").unlink()
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_features_are_those_of_transformers(written, name, backend):
    folder, model = written(name)
    assert_agrees(lone_tower(folder, backend=backend), model)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["opencl", "triton"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"])
def test_gpu_kernels_give_them_too(written, name, backend):
    folder, model = written(name)
    assert_agrees(lone_tower(folder, 16, backend=backend), model, [(5, 3), (1, 2)])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["float16", "sym_int4"])
def test_a_tower_that_outgrows_float16_runs_beside_a_model_in_it(written, tmp_path, format):
    folder, model = written("qwen2_5_vl")
    large = {"visual.blocks.2.mlp.down_proj.weight": 1e5}
    rewritten(folder, tmp_path, lambda tensors: {name: t * large.get(name, 1) for name, t in tensors.items()})
    model = type(model).from_pretrained(tmp_path)
    tower, pixels = lone_tower(tmp_path, 16, backend="opencl", format=format), random_pixels(140, 84)
    assert tower.tensors["vision.output"].dtype == torch.float16
    assert relative_error(tower.encode(pixels), image_features(model, pixels)) < 0.2
    assert not any(finding.fault for finding in tower.backend.self_check.findings)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4_moe", "mistral3"])
def test_beside_low_bit_weights_a_tower_has_8_bits(written, name):
    folder, model = written(name)
    tower = lone_tower(folder, format="sym_int4")
    floats = lone_tower(folder, format="float16")
    pixels = images_for(model, tower.spec)[0]
    assert tower.tensors["vision.blocks.up"].nbytes < floats.tensors["vision.blocks.up"].nbytes
    assert relative_error(tower.encode(pixels), image_features(model, pixels)) < 0.15


def test_a_tile_does_not_depend_on_the_last_one_or_on_the_room(written):
    folder, model = written("qwen2_5_vl")
    roomy, tight = lone_tower(folder), lone_tower(folder, 14)
    large, _, pixels, *_ = images_for(model, roomy.spec)
    roomy.encode(large)
    assert torch.equal(roomy.encode(pixels), tight.encode(pixels))
    with pytest.raises(ValueError, match="more than the 56 patches"):
        tight.encode(large)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_weights_that_are_read_in_many_strips(tmp_path, name):
    beside = VISION_MODELS[name]["beside"]
    wide = {"hidden_size": 640, "num_hidden_layers": 1, "depth": 1, "head_dim": 80, "num_key_value_heads": 8}
    wide |= {"num_attention_heads": 8, "num_heads": 8, "patch_size": 16, "image_size": 128}
    tower = {key: wide.get(key, value) for key, value in beside["vision_config"].items()}
    tower |= {"deepstack_visual_indexes": [0], "out_hidden_size": 432} if name == "qwen3_vl" else {}
    changes = {"beside": beside | {"vision_config": tower}, "hidden_size": 432, "deviation": 0.03}
    model = write_vision_model(tmp_path, name, **changes)
    assert_agrees(lone_tower(tmp_path), model, SHAPES[:1])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("qwen2_5_vl", "visual.", "model.visual."),
        ("qwen3_5", "visual.", "model.language_model.visual."),
        ("qwen3_vl", "visual.", "visual."),
        ("gemma3", "vision_tower.", "vision_tower.vision_model."),
        ("gemma3", "vision_tower.", "model.vision_tower."),
        ("mistral3", "multi_modal_projector.", "model.multi_modal_projector."),
    ],
)
def test_prefixes_of_other_versions(written, tmp_path, name, old, new):
    folder, model = written(name)

    def renamed(key):
        return new + key.partition(old)[2].removeprefix("vision_model.") if old in key else key

    rewritten(folder, tmp_path, lambda tensors: {renamed(key): t for key, t in tensors.items()})
    assert_agrees(lone_tower(tmp_path), model, SHAPES[2:3])


def test_only_the_shards_with_the_tower_are_needed(tmp_path):
    model = write_vision_model(tmp_path, "qwen3_vl", shard_size="200KB")
    _, paths = found_in(tmp_path).files(source := ModelSource(str(tmp_path)))
    assert 1 < len(paths) < len(source.weight_names())
    assert found_in(tmp_path).stamps(source).keys() == {str(p) for p in (tmp_path / "config.json", *paths)}
    assert_agrees(lone_tower(tmp_path), model, SHAPES[2:3])


def test_a_tower_that_was_quantized_with_the_model(written, tmp_path):
    folder, model = written("qwen3_vl")
    name = "model.visual.blocks.1.attn.qkv.weight"
    weight = load_file(folder / "model.safetensors")[name]
    codes = (weight * 64).to(torch.float8_e4m3fn)
    quantized = {name: codes, f"{name}_scale_inv": torch.full((2, 1), 1 / 64)}
    rewritten(folder, tmp_path / "fp8", lambda tensors: tensors | quantized)
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_json(tmp_path / "fp8" / "config.json", quantization_config=method)
    rewritten(folder, tmp_path / "floats", lambda tensors: tensors | {name: codes.float() / 64})
    towers = lone_tower(tmp_path / "fp8", format=None, dtype="float32"), lone_tower(tmp_path / "floats")
    pixels = images_for(model, towers[0].spec)[2]
    assert torch.equal(*(tower.encode(pixels) for tower in towers))


def test_what_the_decoder_is_told(written):
    specs = {name: found_in(written(name)[0]).spec for name in VISION_MODELS}
    assert {spec.image_token for spec in specs.values()} == {IMAGE_TOKEN}
    assert {name: spec.spans for name, spec in specs.items() if spec.spans} == {
        "gemma3": "whole",
        "gemma4_moe": "in window",
    }
    assert (specs["qwen2_5_vl"].mrope, specs["qwen3_5"].mrope) == (
        MRope((1, 3, 2), False),
        MRope((3, 3, 2), True),
    )
    assert [specs[name].deepstack for name in ("qwen3_vl", "qwen3_5")] == [2, 0]
    for spec in specs.values():
        assert {msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=VisionSpec)} == {spec}


def test_the_processors_own_file_comes_first(written, tmp_path):
    folder, model = written("mistral3")
    scale = {"image_mean": 40, "image_std": [50, 60, 70], "do_rescale": False}
    (linked_copy(folder, tmp_path) / "processor_config.json").write_text(
        json.dumps({"image_processor": scale})
    )
    pixels = random_pixels(16, 24)
    expected = image_features(model, pixels, [40 / 255] * 3, [50 / 255, 60 / 255, 70 / 255])
    torch.testing.assert_close(lone_tower(tmp_path).encode(pixels), expected, atol=2e-4, rtol=0)


def test_models_without_a_tower(written, tmp_path):
    write_model(tmp_path / "text", "llama")
    assert found_in(tmp_path / "text") is None
    folder, _ = written("gemma3")
    rewritten(folder, tmp_path / "cut", lambda all: {k: t for k, t in all.items() if "language_model" in k})
    assert found_in(tmp_path / "cut") is None


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "gemma4_moe", "gemma3"])
def test_without_weights_the_config_is_trusted(written, tmp_path, name):
    folder, model = written(name)
    (linked_copy(folder, tmp_path) / "model.safetensors").unlink()
    assert found_in(tmp_path) == replace(found_in(folder), filenames=())
    tower = lone_tower(tmp_path, load_format="dummy")
    rows = tower.encode(images_for(model, tower.spec)[0])
    assert rows.isfinite().all()
    assert rows.any()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_vl", {"out_hidden_size": 80}, "for another model"),
        ("qwen3_vl", {"hidden_act": "quick_gelu"}, "hidden_act must be one of"),
        ("qwen3_vl", {"num_heads": 8}, "heads cannot have the size 6"),
        ("qwen3_vl", {"depth": 4}, r"lacks the tensor visual\.blocks\.3\."),
        ("qwen2_5_vl", {"fullatt_block_indexes": ["a"]}, "a list of whole numbers"),
        ("gemma3", {"intermediate_size": 71}, r"fc1\.weight .* has the shape \[70, 48\]"),
        ("gemma3", {"image_size": 36}, "mm_tokens_per_image must be"),
    ],
)
def test_faulty_towers_are_named(written, tmp_path, name, changes, message):
    folder = linked_copy(written(name)[0], tmp_path)
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=tower | changes)
    with pytest.raises(InputError, match=message):
        LoneTower(folder, 64)


def test_a_tower_of_another_family_is_named(tmp_path):
    write_model(tmp_path, "qwen2_vl")
    with pytest.raises(InputError, match="the vision tower of qwen2_vl is not supported"):
        found_in(tmp_path)


@pytest.mark.slow
def test_the_real_smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    tower = LoneTower(name, 1024)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    shapes = Image.effect_mandelbrot((512, 512), (-2, -1.5, 1, 1.5), 30), Image.radial_gradient("L")
    planes = [image.resize((512, 512)) for image in (*shapes, Image.linear_gradient("L"))]
    pixels = np.array(Image.merge("RGB", planes))
    expected = image_features(model, pixels, [0.5] * 3, [0.5] * 3)
    assert relative_error(tower.encode(pixels), expected) < 1e-4
    assert relative_error(LoneTower(name, 1024, format="sym_int8").encode(pixels), expected) < 0.2
