"""The rotated formats in the engine: their statistics, their cache and their saved folders."""

import gc
import random
import re
import shutil
import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.speculation.test_flag import BODY, streamed
from tests.support.checkpoints import add_tokenizer, write_checkpoint
from tests.support.engines import make_engine, run_requests
from tests.support.families import MODELS, write_model
from tests.support.oracle import logprobs
from tests.support.servers import serving
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.backends import interface
from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.base.errors import InputError
from xpu_llm.base.run import ParallelConfig
from xpu_llm.engine import sample_run
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.quant.rotation import column_scales
from xpu_llm.quant.sample_text import random_tokens

REQUEST = EngineRequest(random.Random(0).choices(range(301), k=90), 3, top_logprobs=1, scores_prompt=True)
pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def result(engine):
    return run_requests(engine, [REQUEST])[0]


def error(model, engine):
    ours, theirs, _ = logprobs(model, REQUEST, result(engine))
    return float((ours - theirs).abs().median())  # now and then a token goes to another expert


def saved_from(folder, format="rot4", **settings):
    engine = make_engine(folder, format, save_path=folder.with_name("saved"), **settings)
    return engine, folder.with_name("saved")


@pytest.mark.parametrize("name", MODELS)
def test_every_family_nears_transformers_as_the_bits_grow_and_is_saved_whole(folder, name):
    model = write_model(folder, name)
    engine, saved = saved_from(folder, "rot6")
    assert error(model, engine) < error(model, make_engine(folder, "rot3")) / 2
    assert error(model, engine) < error(model, make_engine(folder, "sym_int4")) / 1.5
    assert result(make_engine(saved, None, reuse_prefixes=False)) == result(make_engine(folder, "rot6"))


@pytest.mark.parametrize("name", MODELS)
def test_the_statistics_are_those_of_the_inputs_that_transformers_computes(folder, name):
    model = write_model(folder, name)
    tensors = load_file(saved_from(folder)[1] / "model.safetensors")
    config, correlations = model.config.get_text_config(), []
    length = getattr(config, "original_max_position_embeddings", None) or config.max_position_embeddings

    def compare(ours, inputs):
        theirs = column_scales(inputs.flatten(0, -2).norm(dim=0))
        correlations.append(float(torch.stack([ours, theirs]).abs().log().corrcoef()[0, 1]))

    for path, module in model.named_modules():
        stored = re.sub(r"^.*?layers\.", "model.layers.", path) + ".weight_column_scales"
        # The engine applies a shared expert's gate before this matrix, and transformers after it.
        if (ours := tensors.get(stored)) is not None and not path.endswith("shared_expert.down_proj"):
            module.register_forward_pre_hook(lambda _, inputs, ours=ours: compare(ours, inputs[0]))
    with torch.no_grad():
        model(torch.tensor([random_tokens(config.vocab_size)[:length]]))
    assert min(correlations) > 0.8  # these random models amplify the 8 bits of the run


def test_large_inputs_cost_far_less_than_in_sym_int4(folder):
    model = write_checkpoint(folder, "llama", hidden_size=192, intermediate_size=256)
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data[::37] *= 30
        elif re.search("(q|k|v|gate|up)_proj.weight", name):
            weight.data /= 8
    model.save_pretrained(folder)
    assert error(model, make_engine(folder, "rot4")) < error(model, make_engine(folder, "sym_int4")) / 3


def test_an_expert_that_the_text_never_reaches_knows_its_large_inputs(folder):
    model = write_model(folder, "gpt_oss")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[1] = -100
        layer.mlp.experts.gate_up_proj_bias.data[1, 10:12] = 7
    model.save_pretrained(folder)
    tensors = load_file(saved_from(folder)[1] / "model.safetensors")
    found = [s.abs() for name, s in tensors.items() if re.search(r"experts\.1\.down.*column_scales", name)]
    assert found
    assert all(scales.argmin() == 5 and scales[5] < 0.7 for scales in found)


def test_a_later_start_takes_its_weights_from_the_cache(folder, cache, monkeypatch):
    write_model(folder, "qwen3_moe")
    first = result(make_engine(folder, "rot4"))
    monkeypatch.delattr(sample_run._Observer, "run")
    other = result(make_engine(folder, "rot5"))  # which needs only the statistics
    assert result(make_engine(folder, "rot4")) == first != other
    monkeypatch.delattr("xpu_llm.models.rotated_loader.RotatedRounding")
    assert result(make_engine(folder, "rot4")) == first
    assert len(list(cache.iterdir())) == 3


def flip_a_bit(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 4]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda data: data[: len(data) // 2],
        lambda data: data[:999] + bytes(len(data)),
        lambda _: b"",
    ],
)
@pytest.mark.parametrize("kind", ["inputs", "weights", ""])
def test_a_damaged_cache_changes_nothing_whatever_the_threads(folder, cache, damage, kind):
    write_checkpoint(folder, "llama", hidden_size=192, intermediate_size=256)
    first = result(make_engine(folder, "rot4"))
    for path in cache.glob(f"{kind}*"):
        path.write_bytes(damage(path.read_bytes()))
    for threads in (3, 1):
        assert result(make_engine(folder, "rot4", threads=threads, max_num_batched_tokens=17)) == first


def test_it_needs_no_cache_folder(folder, cache):
    write_checkpoint(folder, "llama")
    first = result(make_engine(folder, "rot4"))
    shutil.rmtree(cache)
    cache.touch()
    assert result(make_engine(folder, "rot4")) == first


def test_a_changed_checkpoint_does_not_get_the_old_weights(folder, cache):
    model = write_checkpoint(folder, "llama")
    before = error(model, make_engine(folder, "rot6"))
    model.model.layers[0].mlp.down_proj.weight.data.neg_()
    model.save_pretrained(folder)
    assert error(model, make_engine(folder, "rot6")) < 2 * before
    assert len(list(cache.iterdir())) == 2


def test_a_damaged_checkpoint_is_named(folder):
    model = write_checkpoint(folder, "llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    model.save_pretrained(folder)
    with pytest.raises(InputError, match=r"layers\.1\.down are NaN"):
        make_engine(folder, "rot4")


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("parallel", [ParallelConfig(2), ParallelConfig(1, 2)], ids=str)
def test_ranks_share_out_a_float_model_and_a_saved_one(folder, name, parallel):
    model = write_model(folder, name)
    engine, saved = saved_from(folder, "rot5")
    most = 1.6 * error(model, engine)
    assert error(model, make_split_engine(folder, parallel, "rot5")) < most
    assert error(model, make_split_engine(saved, parallel, None)) < most


@pytest.mark.parametrize(
    ("change", "message"), [(torch.neg, "other column scales"), (None, "lacks the tensor .*column_scales")]
)
def test_a_saved_model_with_wrong_column_scales_is_refused(folder, change, message):
    write_checkpoint(folder, "llama")
    path = saved_from(folder)[1] / "model.safetensors"
    with safe_open(path, "pt") as file:
        tensors, metadata = load_file(path), file.metadata()
    scales = tensors.pop(name := "model.layers.0.self_attn.k_proj.weight_column_scales")
    save_file(tensors | ({name: change(scales)} if change else {}), path.with_suffix(".new"), metadata)
    path.with_suffix(".new").replace(path)
    with pytest.raises(InputError, match=message):
        make_engine(path.parent, None)


@pytest.mark.parametrize("format", ["rot4", pytest.param("auto", marks=pytest.mark.slow)])
def test_a_stream_goes_on_unchanged_through_a_kill_that_takes_the_cache_too(folder, cache, format):
    write_checkpoint(folder, "llama", max_position_embeddings=4096)
    body = BODY | {"max_tokens": 3000, "logprobs": 1}
    with serving(add_tokenizer(folder), "--load-in-low-bit", format, "--max-model-len", 4096) as server:

        def lose_both():
            shutil.rmtree(cache)
            server.engine.kill()

        assert streamed(server, body) == streamed(server, body, lose_both)
        assert "The engine is back" in server.log


def test_the_sample_run_frees_its_buffers_without_the_collector(folder, monkeypatch):
    write_model(folder, "qwen3_moe")
    held = []

    def allocate(*arguments):
        tensors = allocate_on_host(*arguments)
        held.extend(map(weakref.ref, tensors.values()))
        return tensors

    def create_backend(*arguments):
        assert held
        assert all(tensor() is None for tensor in held)
        return interface.create_backend(*arguments)

    monkeypatch.setattr(interface, "allocate_on_host", allocate)
    monkeypatch.setattr("xpu_llm.engine.runner.create_backend", create_backend)
    gc.disable()
    try:
        make_engine(folder, "rot4")
    finally:
        gc.enable()
