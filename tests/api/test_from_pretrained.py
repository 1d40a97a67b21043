import copy
import pickle
import re
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
import transformers

from tests.support import DEFAULT_MODEL
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.lowbit import IDS, formats, logits, relative_error, round_like
from xpu_llm import InputError, RefusedError
from xpu_llm import transformers as ours
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.quant.formats import FORMATS

load = ours.AutoModelForCausalLM.from_pretrained
load_floats = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("name", [*FORMATS, "FP8", "woq_int4", "fp16", "bf16"])
def test_logits_are_those_of_the_rounded_weights(llama, name):
    model = load(llama, load_in_low_bit=name, torch_dtype=torch.float32)
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert not any(isinstance(module, torch.nn.Linear) for module in model.modules())
    assert relative_error(logits(model), logits(round_like(load_floats(llama), model))) < 0.05


def test_nothing_is_quantized_unless_asked(llama):
    assert torch.equal(logits(load(llama)), logits(load_floats(llama)))


@pytest.mark.parametrize(
    ("arguments", "head", "embedding"),
    [
        ({}, "sym_int8", "sym_int8"),
        ({"mixed_precision": True}, "sym_int8", "sym_int8"),
        ({"mixed_precision": False}, "sym_int4", None),
        ({"modules_to_not_convert": ["lm_head"]}, None, None),
        ({"modules_to_not_convert": "embed"}, "sym_int8", None),
    ],
)
def test_the_head_and_its_tied_embedding(llama, arguments, head, embedding):
    model = load(llama, load_in_4bit=True, **arguments)
    assert (formats(model).get("lm_head"), formats(model).get("model.embed_tokens")) == (head, embedding)
    model.tie_weights()
    assert relative_error(logits(model), logits(round_like(load_floats(llama), model))) < 0.05


def test_modules_are_spared_by_part_of_their_name(llama):
    model = load(llama, load_in_4bit=True, load_in_low_bit="nf4", modules_to_not_convert=["0.mlp", "k_proj"])
    spared = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    assert spared == {
        *(f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")),
        *(f"model.layers.{layer}.self_attn.k_proj" for layer in (0, 1)),
    }
    assert formats(model)["model.layers.1.mlp.up_proj"] == "nf4"


def test_transformers_own_arguments_arrive(llama):
    arguments = {"attn_implementation": "eager", "num_hidden_layers": 1, "use_cache": False}
    model, report = load(
        llama,
        load_in_4bit=True,
        dtype="bfloat16",
        device_map="cpu",
        trust_remote_code=True,
        low_cpu_mem_usage=True,
        output_loading_info=True,
        **arguments,
    )
    assert (model.config._attn_implementation, len(model.model.layers), model.config.use_cache) == (
        "eager",
        1,
        False,
    )
    assert logits(model).dtype == model.dtype == torch.bfloat16
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert report["unexpected_keys"]


@pytest.mark.parametrize(
    ("auto", "family", "shape"),
    [
        ("AutoModelForCausalLM", "gpt2", {"n_embd": 72, "n_layer": 2, "n_head": 6}),
        (
            "AutoModelForCausalLM",
            "gemma2",
            {"hidden_size": 72, "num_hidden_layers": 2, "intermediate_size": 99},
        ),
        ("AutoModelForCausalLM", "mamba", {"hidden_size": 64, "num_hidden_layers": 2}),
        (
            "AutoModelForSeq2SeqLM",
            "t5",
            {"d_model": 64, "d_ff": 96, "num_layers": 2, "decoder_start_token_id": 0},
        ),
        (
            "AutoModelForMaskedLM",
            "bert",
            {"hidden_size": 72, "num_hidden_layers": 2, "intermediate_size": 99},
        ),
    ],
)
def test_other_families_load_run_and_save(tmp_path, auto, family, shape):
    config = transformers.AutoConfig.for_model(family, vocab_size=301, **shape)
    floats = getattr(transformers, auto).from_config(config).eval()
    floats.save_pretrained(tmp_path / "floats", max_shard_size="100KB")
    model = getattr(ours, auto).from_pretrained(tmp_path / "floats", load_in_low_bit="asym_int5")
    model.save_low_bit(tmp_path / "saved")
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if config.is_encoder_decoder else {})
    with torch.no_grad():
        observed, expected = model(**inputs).logits, round_like(floats, model)(**inputs).logits
        assert torch.equal(getattr(ours, auto).load_low_bit(tmp_path / "saved")(**inputs).logits, observed)
    assert len(formats(model)) > 8
    assert relative_error(observed, expected) < 0.05


def test_a_model_outlives_its_files_can_be_copied_and_is_freed_at_once(llama, tmp_path):
    model = load(shutil.copytree(llama, tmp_path / "copy"), load_in_4bit=True, cpu_embedding=True)
    (tmp_path / "copy/model.safetensors").write_bytes(b"")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(model))
        assert type(twin) is type(model)
    storage = weakref.ref(twin.lm_head.packed.storage)
    del twin
    assert storage() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"load_in_low_bit": "gguf_q4k_m"}, "gguf_q4k_m.*nearest is asym_int4"),
        ({"load_in_low_bit": "int4"}, "Did you mean sym_int4"),
        ({"group_size": 48}, "group_size must be"),
        ({"imatrix": "file"}, "imatrix"),
        ({"pipeline_parallel_stages": 2}, "pipeline_parallel_stages"),
        ({"model_hub": "modelscope"}, "model_hub"),
        ({"load_in_8bit": True}, "sym_int8"),
        ({"torch_dtype": torch.int8}, "torch_dtype"),
        ({"device_map": {"model": 0, "lm_head": 1}}, "device_map"),
        ({"device_map": "xpu"}, "torch sees no xpu"),
    ],
)
def test_what_cannot_be_done_is_an_error_that_names_it(llama, arguments, message):
    if arguments.get("device_map") == "xpu" and torch.xpu.is_available():
        pytest.skip("there is such a GPU")
    with pytest.raises(InputError, match=message):
        load(llama, load_in_4bit=True, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"speculative": True},
        {"disk_embedding": True},
        {"embedding_qtype": "q2_k"},
        {"modules_to_not_convert": ["nowhere"]},
        {"mixed_precision": True, "load_in_4bit": False},
    ],
)
def test_what_has_no_effect_is_a_warning_that_names_it(llama, arguments):
    with pytest.warns(UserWarning, match=next(iter(arguments))):
        load(llama, **{"load_in_4bit": True} | arguments)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_that_a_windows_editor_saved(llama, tmp_path, encoding):
    model = load(llama, load_in_4bit=True)
    model.save_low_bit(tmp_path / "saved")
    for folder in (shutil.copytree(llama, tmp_path / "copy"), tmp_path / "saved"):
        edit_json(folder / "generation_config.json", top_k=7)
        for path in folder.glob("*.json"):
            path.write_text(path.read_text(), encoding, newline="\r\n")
        again = load(folder, load_in_4bit=True)
        assert torch.equal(logits(again), logits(model))
        assert (again.generation_config.top_k, again.name_or_path) == (7, str(folder))


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(OSError, match="absent does not exist"):
        load(tmp_path / "absent", load_in_4bit=True)


@pytest.mark.parametrize("tied", [False, True])
def test_low_bit_weights_count_as_parameters(tmp_path, tied):
    write_checkpoint(tmp_path, tie_word_embeddings=tied)
    model, floats = load(tmp_path, load_in_4bit=True), load(tmp_path)
    for choice in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**choice) == floats.num_parameters(**choice)


def test_an_unknown_argument_is_not_swallowed(llama):
    with pytest.raises(TypeError, match="load_in_3bit"):
        load(llama, load_in_4bit=True, load_in_3bit=True)


def test_a_damaged_checkpoint_is_named(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors is cut off"):
        load(folder, load_in_4bit=True)


def test_weights_that_would_not_fit_are_refused_from_the_config_alone(tmp_path, monkeypatch):
    transformers.LlamaConfig(dtype="bfloat16").save_pretrained(tmp_path)  # 7B
    monkeypatch.setattr("xpu_llm.lowbit.fitting.available_memory_bytes", lambda: 5 * GIB)
    for arguments, need in (({}, "12.55"), ({"load_in_low_bit": "sym_int8"}, "6.78")):
        with pytest.raises(RefusedError, match=f"need {need} GiB, and main memory offers 4.50") as refusal:
            load(tmp_path, **arguments)
        assert re.findall('"(.*)"', str(refusal.value)) == ["rot5", "rot4", "rot3"]


LOAD_AND_REPORT = """
import sys, transformers
from xpu_llm.transformers import AutoModelForCausalLM
def peak():
    return 1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
transformers.LlamaForCausalLM, (before := peak())
AutoModelForCausalLM.from_pretrained(sys.argv[1], load_in_4bit=True, torch_dtype="float16")
print(before, peak())
"""


def loading_peaks(model):
    output = subprocess.check_output([sys.executable, "-c", LOAD_AND_REPORT, model])
    return map(int, output.split()[-2:])


def test_the_float_model_is_never_held(tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 6}
    write_checkpoint(tmp_path, **shape)
    edit_json(tmp_path / "config.json", dtype="bfloat16")  # the files are float32
    before, after = loading_peaks(tmp_path)
    assert after - before < 120 * MIB < (tmp_path / "model.safetensors").stat().st_size / 2


@pytest.mark.slow
def test_the_default_model_loads_within_two_gibibytes():
    _, peak = loading_peaks(DEFAULT_MODEL)
    assert peak < 2 * GIB
