import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import Type, config_for, convert, engine_for, model_with, tokenizer_settings
from tests.support.servers import serving
from xpu_llm import LLM, SamplingParams
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.file import read_gguf
from xpu_llm.cli.main import main
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.spec.weights import model_weights

SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
DOWN = "blk.1.ffn_down.weight"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def q4_k_m(name):
    return Type.Q6_K if name.startswith("output") or "attn_v" in name or name == DOWN else Type.Q4_K


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("checkpoint"), **SHAPE)
    return folder


@pytest.fixture(scope="module")
def file(folder, tmp_path_factory):
    convert(folder, path := tmp_path_factory.mktemp("file") / "model.gguf", q4_k_m)
    return path


@pytest.fixture
def plan(capsys):
    def run(*words):
        status = main(["plan", "--device", "cpu", *map(str, words)])
        output = capsys.readouterr()
        return status, " ".join((output.out + output.err).split())

    return run


def test_the_plan_equals_the_bytes_loaded_and_the_files_size(file, plan):
    decoder = Runner(config := config_for(file), WorkerHealth()).decoder
    weights = model_weights(decoder.model, config.precision)
    loaded = sum(decoder.tensors[weight.buffer_name].nbytes for weight in weights)
    assert json.loads(plan(file, "--json")[1])["per_device"]["weights_bytes"] == loaded
    assert 0.99 < loaded / file.stat().st_size < 1.03


def test_a_file_is_found_however_it_is_named(file, folder, plan, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "published/small").mkdir(parents=True)
    (tmp_path / "published/small/model.gguf").symlink_to(file)
    hub.publish("owner/repository", tmp_path / "published")
    shutil.copytree(folder, "both")
    (tmp_path / "alone").mkdir()
    for name in ("My Model.GGUF", "sha256-12ab", "alone/a.gguf", "alone/mmproj-a.gguf", "both/a.gguf"):
        (tmp_path / name).symlink_to(file)
    for words in (
        ["My Model.GGUF"],
        ["~/My Model.GGUF", "--quantization", "gguf"],
        ["sha256-12ab"],
        ["alone"],
        ["both", "--load-format", "gguf"],
        ["owner/repository/small/model.gguf"],
    ):
        assert json.loads(plan(*words, "--json")[1])["format"] == "gguf", words
    assert json.loads(plan("both", "--json")[1])["format"] == "float32"

    (tmp_path / "alone/b.gguf").symlink_to(file)
    for words, message in (
        (["alone"], "as in alone:a.gguf. It has a.gguf, b.gguf."),
        (["missing.gguf"], "does not exist"),
        (["both/small/missing.gguf"], "does not exist"),
        ([folder, "--load-format", "gguf"], "needs a GGUF file"),
        ([file, "--load-format", "safetensors"], "contradicts"),
        ([file, "--quantization", "gptq"], "contradicts the checkpoint, which is gguf"),
        ([folder, "--quantization", "gguf"], "contradicts"),
        ([file, "--load-in-low-bit", "sym_int4"], "already quantized"),
    ):
        status, output = plan(*words)
        assert (status, message in output) == (2, True), output


def test_a_file_of_floats_may_be_quantized_at_load(folder, plan, tmp_path):
    convert(folder, path := tmp_path / "model.gguf", lambda name: Type.F16)
    flags = ("--load-in-low-bit", "sym_int4", "--json")
    ours, original = (json.loads(plan(*w, *flags)[1]) for w in ([path, "--quantization", "gguf"], [folder]))
    assert ours["per_device"]["weights_bytes"] == original["per_device"]["weights_bytes"]


def putting(name, tensor):
    return {"edit": lambda tensors: tensors.update({name: tensor})}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (putting(DOWN, (np.zeros((256, 66), np.uint8), Type.TQ2_0)), f"{DOWN} in {{}} has the type TQ2_0"),
        (putting(DOWN, np.zeros((256, 128), np.float32)), f"{DOWN} in {{}} has the shape [256, 128]"),
        (
            putting("output_norm.weight", (np.zeros(272, np.uint8), Type.Q8_0)),
            "output_norm.weight in {} is Q8_0",
        ),
        (putting("blk.1.attn_q.bias", np.zeros(256, np.float32)), "has the tensor blk.1.attn_q.bias"),
        (putting("rope_factors_long.weight", np.ones(16, np.float32)), "has the tensor rope_factors_long"),
        (putting("rope_freqs.weight", np.ones(8, np.float32)), "rope_freqs.weight in {} is F32 [8]"),
        ({"edit": lambda tensors: tensors.pop(DOWN)}, f"lacks the tensor {DOWN}"),
        ({"settings": {"llama.block_count": 1}}, "has the tensor blk.1."),
        ({"settings": {"llama.attention.head_count_kv": 4}}, "blk.0.attn_k.weight in {} has the shape"),
        ({"settings": {"llama.attention.head_count": [8, 4]}}, "attention.head_count must be a whole number"),
        ({"settings": {"llama.vocab_size": 300}}, "has 301 rows, but vocab_size says 300"),
        ({"settings": {"llama.rope.dimension_count": 16}}, "rope.dimension_count must be the head size"),
        ({"settings": {"llama.rope.scaling.type": "longrope"}}, "rope.scaling.type must be"),
        ({"settings": {"llama.rope.scaling.attn_factor": 1.5}}, "llama.rope.scaling.attn_factor = 1.5"),
        ({"settings": {"llama.attention.causal": False}}, "llama.attention.causal = False"),
        ({"settings": {"llama.logit_scale": 2.0}}, "llama.logit_scale = 2.0"),
        ({"settings": {"general.architecture": "mamba"}}, "architecture mamba is not supported"),
        ({"settings": {"general.type": "adapter"}}, "general.type is adapter"),
        ({"settings": {"split.count": 3}}, "ends in -00001-of-00003.gguf"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(folder, plan, tmp_path, changes, message):
    convert(folder, path := tmp_path / "model.gguf", **changes)
    status, output = plan(path)
    assert (status, message.format(path) in output) == (2, True), output


def test_a_damaged_file_is_refused(file, plan, tmp_path):
    data, path = file.read_bytes(), tmp_path / "model.gguf"
    type_at = data.index(DOWN.encode()) + len(DOWN) + 4 + 2 * 8  # after its axes
    for content, message in (
        (b"", "not a GGUF file"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\1\0\0\0" + data[8:], "of version 1"),
        (b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (data[:24] + b"\xff" * 8 + data[32:], "cut off or damaged"),
        (data[:type_at] + bytes([Type.Q4_K]) + data[type_at + 1 :], f"where {DOWN} ends"),
        *((data[:length], "cut off or damaged") for length in (6, 30, 700, len(data) // 2, len(data) - 1)),
    ):
        path.write_bytes(content)
        status, output = plan(path)
        assert (status, message in output) == (2, True), output


def test_a_scale_that_is_no_number_stops_the_load(file, tmp_path):
    data, end = bytearray(file.read_bytes()), read_gguf(file).tensor(DOWN).end
    data[end - 2 : end] = np.float16("nan").tobytes()
    (path := tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(InputError, match=f"{DOWN} .* NaN"):
        engine_for(path)


@pytest.mark.slow
def test_doctor_checks_the_kernels_of_a_file(file, capsys):
    assert main(["doctor", "--device", "cpu", "--json", "--config", str(file)]) == 0
    assert json.loads(capsys.readouterr().out)["self_check"]["kernels"]


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """A random checkpoint with SmolLM2's vocabulary."""
    folder = tmp_path_factory.mktemp("wordy")
    write_checkpoint(folder, vocab_size=49152, hidden_size=32, intermediate_size=64, num_attention_heads=4)
    return folder


def plain_blocks(name):
    types = {"attn_q": Type.Q5_0, "attn_k": Type.Q5_1, "ffn_gate": Type.Q4_0, "ffn_up": Type.Q4_1}
    return types.get(name.split(".")[-2], Type.Q8_0)


@pytest.mark.parametrize("is_trained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_served_file_has_transformers_tokens_and_probabilities(is_trained, small_model, wordy, tmp_path):
    folder, path = small_model if is_trained else wordy, tmp_path / "model.gguf"
    weights = convert(folder, path, plain_blocks, tokenizer_settings(small_model))
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_model)
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    with serving(path, "--max-model-len", 256, "--max-num-seqs", 2) as server:
        options = {"model": str(path), "temperature": 0}
        chat = server.client.chat.completions.create(messages=CHAT, max_tokens=60, **options)
        scored = server.client.completions.create(prompt=text, echo=True, logprobs=0, max_tokens=1, **options)
    prompt = torch.tensor(tokenizer.encode(text))
    assert chat.usage.prompt_tokens == len(prompt)
    if is_trained:
        assert ("Paris" in chat.choices[0].message.content, chat.choices[0].finish_reason) == (True, "stop")
    with torch.no_grad():
        theirs = model_with(folder, weights, tmp_path / "same")(prompt[None, :-1]).logits[0].log_softmax(1)
    ours = torch.tensor(scored.choices[0].logprobs.token_logprobs[1:-1])
    # What remains is the 16-bit cache and 8-bit activations.
    assert (ours - theirs.gather(1, prompt[1:, None])[:, 0]).abs().mean() < (0.1 if is_trained else 0.03)


@pytest.mark.slow
def test_llm_takes_another_tokenizer_and_template(small_model, wordy, tmp_path):
    convert(
        wordy, path := tmp_path / "model.gguf", plain_blocks, tokenizer_settings(small_model, "unheard-of")
    )
    limits = {"device": "cpu", "max_model_len": 64, "max_num_seqs": 1}
    with pytest.raises(InputError, match=r"unheard-of.*--tokenizer"):
        LLM(path, **limits)
    with LLM(path, tokenizer=small_model, chat_template="{{ 'Paris is' }}", **limits) as llm:
        (result,) = llm.chat(CHAT, SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == transformers.AutoTokenizer.from_pretrained(small_model).encode(
        "Paris is"
    )
