"""MTP heads: beside transformers, from every kind of file, and with drafts that are really accepted."""

import json
import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import REPOSITORY
from tests.support.checkpoints import edit_json
from tests.support.engines import make_engine, run_requests
from tests.support.gguf_files import Type, convert
from tests.support.mtp import DEEPSEEK, GEMMA, QWEN, following, watch_drafts, write_with_head
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.run import ParallelConfig
from xpu_llm.base.sampling import Sampling
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.spec.speculation import Speculation

ONLY_THE_HEAD = Speculation(most_drafts=3, looks_up=False)
CONVERTED = json.loads((REPOSITORY / "tests/gguf_files/data/converted.json").read_text())


def drafted(engine):
    """Two prompts of several steps. The biases leave so few tokens that some drafts are accepted."""
    seen, prompts = watch_drafts(engine), [random.Random(n).choices(range(301), k=n) for n in (45, 7)]
    few = dict.fromkeys((3, 4), 1000.0)
    run_requests(engine, [EngineRequest(prompt, 9, logit_bias=few) for prompt in prompts])
    assert max(len(draft) for _, draft, _ in seen) == 2
    return seen


def largest_error(seen, reference):
    return max(float((logits - reference(known, draft)).abs().max()) for known, draft, logits in seen)


def with_head(folder, head, *format, **settings):
    return make_engine(
        folder, *format, speculation=ONLY_THE_HEAD, mtp=head, max_num_batched_tokens=20, **settings
    )


@pytest.mark.parametrize("name", [*QWEN, *DEEPSEEK, *GEMMA])
def test_a_heads_logits_equal_transformers(tmp_path, name):
    head, reference = write_with_head(tmp_path, name)
    assert largest_error(drafted(with_head(tmp_path, head)), reference) < 1e-3


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3", "gemma4"])
def test_they_do_on_two_ranks(tmp_path, name):
    head, reference = write_with_head(tmp_path, name)
    engine = make_split_engine(tmp_path, ParallelConfig(tensor=2), speculation=ONLY_THE_HEAD, mtp=head)
    assert largest_error(drafted(engine), reference) < 1e-3


@pytest.mark.parametrize(
    "name", ["qwen3_5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek_v3", "gemma4"))]
)
@pytest.mark.parametrize("backend", ["reference", pytest.param("opencl", marks=pytest.mark.slow)])
def test_they_do_on_other_backends(tmp_path, name, backend, caplog):
    head, reference = write_with_head(tmp_path, name)
    assert largest_error(drafted(with_head(tmp_path, head, "float32", backend)), reference) < 2e-3
    assert "Warning" not in caplog.text


def head_as_gguf(folder, name, path, kind=Type.F32):
    """As llama.cpp's converter has it: one more block, whose own tensors are under `nextn`."""
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    layers, extra = config["num_hidden_layers"], {}
    ends = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    ends |= {"norm": "shared_head_norm", "shared_head.norm": "shared_head_norm"}
    for key in list(tensors):
        module = re.sub(rf"^(mtp|model\.layers\.{layers})\.|\.weight$", "", key)
        if end := ends.get(module, module if module in ends.values() else None):
            values = tensors.pop(key).numpy()
            extra[f"blk.{layers}.nextn.{end}.weight"] = values + np.float32(name in QWEN and "norm" in end)
        elif key.startswith("mtp."):
            tensors[key.replace("mtp.layers.0", f"model.layers.{layers}")] = tensors.pop(key)
    (renamed := path.with_suffix("")).mkdir()
    (renamed / "config.json").write_text(json.dumps(config))
    save_file(tensors, renamed / "model.safetensors")
    architecture = CONVERTED[name]["architecture"] if name in CONVERTED else name.replace("_", "")
    settings = {f"{architecture}.block_count": layers + 1, f"{architecture}.nextn_predict_layers": 1}
    convert(renamed, path, lambda _: kind, settings, lambda found: found.update(extra), CONVERTED.get(name))
    return path


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "deepseek_v3", "glm4_moe"])
def test_they_do_from_gguf(tmp_path, name):
    _, reference = write_with_head(tmp_path / "model", name)
    path = head_as_gguf(tmp_path / "model", name, tmp_path / "converted.gguf")
    for model in (path, tmp_path / "model"):
        assert largest_error(drafted(with_head(model, path)), reference) < 1e-3


def test_gemmas_drafter_does_from_gguf(tmp_path):
    head, reference = write_with_head(tmp_path, "gemma4")
    tensors, config = load_file(head / "model.safetensors"), json.loads((head / "config.json").read_text())
    projections = {f"nextn.{key}": tensors.pop(key).numpy() for key in list(tensors) if "projection" in key}
    save_file(tensors, head / "model.safetensors")
    (head / "config.json").write_text(json.dumps(config["text_config"]))
    own = {
        "block_count": 3,
        "nextn_predict_layers": 3,
        "attention.shared_kv_layers": 3,
        "embedding_length": 40,
    }
    own |= {"embedding_length_out": 72, "attention.head_count": 4, "feed_forward_length": 100}
    own |= {"attention.sliding_window_pattern": [True, True, False], "embedding_length_per_layer_input": 0}
    header = {"architecture": "gemma4-assistant", "settings": CONVERTED["gemma4"]["settings"] | own}
    convert(head, path := tmp_path / "head.gguf", edit=lambda found: found.update(projections), header=header)
    assert largest_error(drafted(with_head(tmp_path, path)), reference) < 1e-3


def correlation(seen, reference):
    pairs = (torch.stack([logits, reference(known, draft)]) for known, draft, logits in seen)
    return torch.stack([pair.corrcoef()[0, 1] for pair in pairs]).median()


EVEN = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "linear_value_head_dim": 32}
EVEN["deviation"] = 0.03  # larger random weights magnify every rounding


@pytest.mark.parametrize("format", ["sym_int8", "rot5"])
def test_a_head_is_held_in_few_bits_beside_a_low_bit_model(tmp_path, format):
    head, reference = write_with_head(tmp_path, "qwen3_5", **EVEN)
    engine = with_head(tmp_path, head, format)
    held = engine._runner.decoder.slabs["layers.3.qkv"][0].matrix.format.name
    assert held == {"rot5": "sym_int4"}.get(format, format)
    assert correlation(drafted(engine), reference) > 0.85


def test_a_quantized_gguf_head_keeps_its_type(tmp_path):
    _, reference = write_with_head(tmp_path / "model", "qwen3_5", **EVEN)
    path = head_as_gguf(tmp_path / "model", "qwen3_5", tmp_path / "converted.gguf", Type.Q8_0)
    engine = with_head(path, path, None)
    assert engine._runner.decoder.slabs["layers.3.qkv"][0].matrix.format.bits == 8
    assert correlation(drafted(engine), reference) > 0.99


@pytest.mark.parametrize("quantized", ["layers", r"model\.layers"], ids=["with the model", "unlisted floats"])
def test_a_quantized_checkpoints_head_is_read_as_it_is_stored(tmp_path, quantized):
    head, reference = write_with_head(tmp_path, "qwen3_5", **EVEN)
    tensors = load_file(path := tmp_path / "model.safetensors")
    for name in [name for name in tensors if re.search(rf"{quantized}.*(_proj|_qkv|_z)\.weight", name)]:
        scale = tensors[name].abs().max() / 448
        tensors[f"{name}_scale_inv"] = scale.expand([-(-size // 128) for size in tensors[name].shape]).clone()
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, path)
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    assert correlation(drafted(with_head(tmp_path, head, None)), reference) > 0.9


def requests():
    sampled = [
        Sampling(),
        Sampling(temperature=1.1, seed=1),
        Sampling(temperature=0.8, frequency_penalty=0.1),
    ]
    return [
        EngineRequest([2 + index, 5, following(2 + index, 5)], 60, s, top_logprobs=2)
        for index, s in enumerate(sampled)
    ]


@pytest.mark.parametrize(
    "settings",
    [{}, {"block_size": 7, "kv_blocks": 14, "max_model_len": 70, "swaps": True, "max_num_seqs": 5}],
    ids=["roomy", "crowded"],
)
def test_a_trained_heads_drafts_are_accepted_and_change_no_bit(trained, settings):
    expected = run_requests(make_engine(trained, "sym_int8"), requests())
    engine = with_head(trained, trained, "sym_int8", **settings)
    assert [result.generated for result in run_requests(engine, requests())] == [
        r.generated for r in expected
    ]
    counts = engine.stats().counts
    assert 0.6 * counts.drafted_tokens < counts.accepted_tokens < counts.drafted_tokens
    assert counts.accepted_tokens > 90
    assert (counts.preemptions > 0) == bool(settings)
