"""Prompts with images, from their tiles on, beside transformers."""

import hashlib
import random
from functools import cache

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file, save_file

from tests.support import vision
from tests.support.engines import ids, make_engine, run_requests
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.run import ImageLimits, Offload, ParallelConfig
from xpu_llm.ipc.messages import EngineRequest, Submit
from xpu_llm.spec.speculation import Speculation

IMAGES = ImageLimits(per_prompt=4, most_pixels=1 << 16, tile_patches=300, tile_tokens=40)
GRIDS = [(3, 5), (6, 2), (1, 1)]  # tokens across and down
BREAK = 295


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(name):
        return (folder := tmp_path_factory.mktemp("model")), vision.write_vision_model(folder, name)

    return model


def picture(model, grid, seed):
    """Its pixels, and the tokens that stand for them."""
    config, tower = model.config, model.config.vision_config
    if config.model_type in ("idefics3", "smolvlm", "gemma3"):
        pixels = vision.random_pixels(tower.image_size, tower.image_size, seed)
        return pixels, [vision.IMAGE_TOKEN] * len(vision.image_features(model, pixels))
    side = tower.patch_size * (3 if config.model_type == "gemma4" else 2)
    row = [vision.IMAGE_TOKEN] * grid[0]
    tokens = ([*row, BREAK] * grid[1])[:-1] if config.model_type == "mistral3" else row * grid[1]
    return vision.random_pixels(grid[0] * side, grid[1] * side, seed), tokens


def prompt_with(model, grids, seed=0, **fields):
    words, prompt, tiles, pictures = random.Random(0), [], [], []
    for index, grid in enumerate(grids):
        pixels, tokens = picture(model, grid, seed + index)
        prompt += [*words.choices(range(3, 280), k=7), vision.IMAGE_START]
        tile = vision.tile_of(pixels, len(prompt), len(prompt) + len(tokens))
        tiles.append(structs.replace(tile, digest=hashlib.sha256(tile.pixels).digest()))
        prompt += [*tokens, vision.IMAGE_END]
        pictures.append(pixels)
    prompt += words.choices(range(3, 280), k=21)
    return EngineRequest(prompt, **{"max_tokens": 6, "top_logprobs": 0} | fields, images=tiles), pictures


def joined(config, pictures):
    each, inputs = [vision.image_inputs(config, pixels) for pixels in pictures], {}
    for key in each[0]:
        values = [own[key] for own in each]
        if config.model_type in ("gemma4", "mistral3"):
            shape = torch.tensor([value.shape for value in values]).amax(0)
            for index, value in enumerate(values):
                values[index] = value.new_full(shape.tolist(), -1 if key == "image_position_ids" else 0)
                values[index][tuple(map(slice, value.shape))] = value
        inputs[key] = torch.cat(values, dim=int(config.model_type in ("idefics3", "smolvlm")))
    return inputs


@torch.no_grad()
def theirs(model, tokens, pictures):
    tokens, kind = torch.tensor([tokens]), model.config.model_type
    inputs, is_image = (
        joined(model.config, pictures) if pictures else {},
        (tokens == vision.IMAGE_TOKEN).long(),
    )
    if kind.startswith(("qwen", "gemma")):
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = is_image
    logprobs = model(input_ids=tokens, use_cache=False, **inputs).logits[0].log_softmax(1)
    return logprobs[range(tokens.shape[1] - 1), tokens[0, 1:]]


def check(model, engine, tolerance=1e-3):
    """Prompts and replies, in one batch."""
    special = dict.fromkeys(range(vision.IMAGE_TOKEN, BREAK), -100.0)
    cases = [
        prompt_with(model, grids, seed, scores_prompt=True, logit_bias=special)
        for seed, grids in enumerate((GRIDS, [], GRIDS[1:2]))
    ]
    results = run_requests(engine, [request for request, _ in cases])
    for (request, pictures), result in zip(cases, results, strict=True):
        expected = theirs(model, [*request.prompt, *ids(result.generated)], pictures)
        found = torch.tensor([token.logprob for token in (*result.scored, *result.generated)])
        assert (found - expected).abs().max() < tolerance


@pytest.mark.parametrize("name", vision.VISION_MODELS)
def test_several_images_in_a_batch_equal_transformers(models, name):
    folder, model = models(name)
    check(model, make_engine(folder, images=IMAGES, max_num_batched_tokens=23))


@pytest.mark.parametrize("split", [{"tensor": 2}, {"pipeline": 2}])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_they_do_on_several_ranks(models, name, split):
    folder, model = models(name)
    check(model, make_split_engine(folder, ParallelConfig(**split), images=IMAGES))


@pytest.mark.parametrize("backend", ["reference", pytest.param("opencl", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_moe"])
def test_they_do_on_other_backends(models, name, backend):
    folder, model = models(name)
    check(model, make_engine(folder, backend=backend, images=IMAGES, max_num_batched_tokens=23), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_they_do_with_a_layer_on_the_cpu(models, name):
    (folder, model), parallel = models(name), ParallelConfig(offload=Offload(layers=range(1)))
    check(model, make_engine(folder, backend="opencl", images=IMAGES, parallel=parallel), 2e-3)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "mistral3"])
def test_chunks_preemption_drafts_and_restarts_change_no_bit(models, name):
    folder, model = models(name)
    requests = [prompt_with(model, GRIDS, seed, max_tokens=40)[0] for seed in (0, 10, 20)]
    roomy = make_engine(folder, "sym_int8", images=IMAGES)
    expected = [run_requests(roomy, [request])[0].generated for request in requests]
    limits = {"max_model_len": 144, "kv_blocks": 13, "max_num_batched_tokens": 19}
    tight = make_engine(folder, "sym_int8", images=IMAGES, speculation=Speculation(), **limits)
    assert [result.generated for result in run_requests(tight, requests)] == expected
    assert tight.scheduler.preemptions

    anew, rest = make_engine(folder, "sym_int8", images=IMAGES), []
    anew.submit(Submit(0, requests[0], ids(expected[0][:9])))
    while anew.busy:
        anew.launch()
        rest += [token for output in anew.collect() for token in output.generated]
    assert rest == expected[0][9:]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_a_prefix_is_reused_only_up_to_another_image(models, name):
    folder, model = models(name)
    first, other = (prompt_with(model, GRIDS[:2], seed)[0] for seed in (0, 5))
    mixed = structs.replace(first, images=[first.images[0], other.images[1]])
    engine, cold = (
        make_engine(folder, images=IMAGES, reuse_prefixes=on, block_size=4) for on in (True, False)
    )
    results = [run_requests(engine, [request])[0] for request in (first, first, mixed, other)]
    assert [result.generated for result in results] == [
        run_requests(cold, [request])[0].generated for request in (first, first, mixed, other)
    ]
    _, same, partly, different = (result.reused_tokens for result in results)
    assert same > first.images[1].end
    assert first.images[0].end <= partly <= first.images[1].start
    assert different <= first.images[0].start


def test_a_damaged_tower_fails_only_requests_with_images(tmp_path, caplog):
    model = vision.write_vision_model(tmp_path, "qwen3_vl")
    tensors = load_file(path := tmp_path / "model.safetensors")
    del tensors[next(name for name in tensors if "visual.blocks.1.attn.proj.weight" in name)]
    save_file(tensors, path)
    requests = [prompt_with(model, grids)[0] for grids in (GRIDS, [])]
    seeing, text = run_requests(make_engine(tmp_path, images=IMAGES), requests)
    assert "blocks.1.attn.proj" in seeing.error
    assert "requests with images will fail" in caplog.text
    assert len(text.generated) == 6
