import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.candidates import PRESENT_GPU
from tests.support.checkpoints import add_tokenizer, edit_json, linked_copy, write_checkpoint
from tests.support.engines import make_engine, run_requests
from tests.support.families import MODELS, write_model
from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import GIB, parse_bytes
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.save_folder import SaveOrder
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.cli.main import main
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import EngineRequest, WorkerConfig
from xpu_llm.memory.budget import Budget
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.quantizer.calibration import Calibration
from xpu_llm.quantizer.divergence import final_states
from xpu_llm.quantizer.plan import plan_quantizing
from xpu_llm.quantizer.quantizer import Quantizer
from xpu_llm.quantizer.task import Task
from xpu_llm.quantizer.text import Texts, read_text
from xpu_llm.transformers import AutoModelForCausalLM

MANUAL = "\n".join(topics.values())
LENGTH = 64
COMMAND = [
    sys.executable,
    "-c",
    "import sys; from xpu_llm.cli.main import main; sys.exit(main())",
    "quantize",
]
EVERY_KIND = ("llama, tied, sharded", "gemma2", "phi4 with longrope", "qwen2_moe", "qwen3_5", "qwen3_vl_moe")


@pytest.fixture(autouse=True)
def _same_threads_afterwards():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("tiny"), max_position_embeddings=LENGTH)
    return add_tokenizer(folder)


def quantizer(folder, target, format="sym_int4", group_size=None, calibrates=True, device="cpu"):
    """With the sequences that it measures on."""
    precision = RequestedPrecision(format, group_size=group_size).resolve("float32")
    weights = list(map(str, ModelSource(str(folder)).weight_files()))
    limits = Limits(1, LENGTH, LENGTH, 8, 16, 32)
    config = WorkerConfig(
        str(folder / "config.json"), weights, "cpu", precision, limits, reuse_prefixes=False
    )
    # Few distinct tokens, since inputs that spread evenly over all directions leave nothing to gain.
    tokens = torch.randint(3, 15, (28, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
    calibration = [*tokens[4:], [5], [6, 7]] if calibrates else []
    return Quantizer(
        Task(config, SaveOrder(str(target), {}), calibration, tokens[:4], device), lambda *_: None
    ), tokens[:4]


def served_log_probabilities(folder, sequences):
    engine, found = make_engine(folder, None, threads=1, max_num_seqs=256, reuse_prefixes=False), []
    for tokens in sequences:
        run_requests(engine, [EngineRequest([*tokens, 0], 0, top_logprobs=0, scores_prompt=True)])
        found.append(engine._runner.sampler.logits[: len(tokens)].log_softmax(1))
    return torch.stack(found)


@torch.no_grad()
def log_probabilities(model, sequences):
    return model(torch.tensor(sequences)).logits.float().log_softmax(-1)


def divergence(exact, other):
    return float((exact.exp() * (exact - other)).sum(-1).mean())


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("format", ["sym_int4", "rot4"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in EVERY_KIND else pytest.mark.slow) for name in MODELS]
)
def test_every_family_gains_and_is_saved_with_the_divergence_that_was_reported(name, format, tmp_path):
    original = write_model(tmp_path / "float", name)
    made, held_out = quantizer(tmp_path / "float", tmp_path / "saved", format)
    result = made.run()
    made.save()
    exact, served = (
        log_probabilities(original, held_out),
        served_log_probabilities(tmp_path / "saved", held_out),
    )
    assert result.divergence == pytest.approx(divergence(exact, served), rel=0.03)
    assert result.divergence < 0.85 * result.rounded_divergence


@pytest.mark.parametrize(
    ("format", "size"), [("asym_int5", 128), ("nf3", 32), ("fp8_e5m2", None), ("rot3", None)]
)
def test_other_formats_and_group_sizes_gain_in_experts_and_recurrent_layers(format, size, tmp_path):
    write_model(tmp_path / "float", "qwen3_5_moe")
    result = quantizer(tmp_path / "float", tmp_path / "saved", format, size)[0].run()
    assert result.divergence < 0.85 * result.rounded_divergence


@pytest.mark.skipif(not PRESENT_GPU, reason="needs a GPU")
@pytest.mark.parametrize("format", ["rot4", "sym_int4", "asym_int4", "nf4"])
def test_a_gpu_calibrates_as_well_as_the_cpu(format, tmp_path):
    write_model(tmp_path / "float", "qwen2_moe")
    on_gpu, on_cpu = (
        quantizer(tmp_path / "float", tmp_path / "saved", format, device=device)[0].run()
        for device in (PRESENT_GPU, "cpu")
    )
    assert on_gpu.divergence < min(0.85 * on_gpu.rounded_divergence, 1.3 * on_cpu.divergence)


def test_a_gpu_that_is_absent_is_named(tiny, tmp_path):
    absent = "xpu" if PRESENT_GPU == "cuda" else "cuda"
    with pytest.raises(InputError, match="finds no such GPU"):
        quantizer(tiny, tmp_path, device=absent)


def test_layers_with_a_shared_cache_and_their_own_embeddings_get_their_real_inputs(tmp_path):
    write_model(tmp_path / "float", "gemma4")
    (made, held_out), runs = quantizer(tmp_path / "float", tmp_path / "saved"), []
    assert made._decoder.model.shared_caches
    assert made._decoder.model.per_layer_input
    calibration = Calibration(made._decoder, made._backend, made._floats, held_out, torch.device("cpu"))
    calibration.run(runs.append)
    assert torch.equal(calibration._hidden, final_states(made._decoder, held_out, runs.append))


def test_every_matrix_of_every_expert_is_calibrated(tmp_path):
    write_model(tmp_path / "float", "qwen3_next")
    for name in ("rounded", "calibrated"):
        made, _ = quantizer(tmp_path / "float", tmp_path / name, calibrates=name == "calibrated")
        made.run()
        made.save()
    rounded, calibrated = (
        load_file(tmp_path / name / "model.safetensors") for name in ("rounded", "calibrated")
    )
    changed = {name for name in rounded if not torch.equal(rounded[name], calibrated[name])}
    assert changed == {name for name in rounded if rounded[name].dtype == torch.uint8 and ".layers." in name}


def test_without_calibration_it_saves_what_the_server_would(tiny, tmp_path):
    made, _ = quantizer(tiny, tmp_path / "ours", calibrates=False)
    made.run()
    made.save()
    make_engine(tiny, "sym_int4", save_path=tmp_path / "servers")
    assert contents(tmp_path / "ours") == contents(tmp_path / "servers")


@pytest.mark.parametrize("calibrates", [False, True])
def test_a_damaged_checkpoint_is_named(calibrates, tiny, tmp_path):
    weights = load_file(path := linked_copy(tiny, tmp_path / "float") / "model.safetensors")
    weights["model.layers.0.input_layernorm.weight"][3] = torch.nan
    path.unlink()
    save_file(weights, path)
    with pytest.raises(InputError, match="NaN or infinite"):
        quantizer(path.parent, tmp_path / "saved", calibrates=calibrates)[0].run()


def run_measured(*words):
    """The output, and the peak of both processes' memory as a share of what it announced."""
    with subprocess.Popen([*COMMAND, *map(str, words)], stdout=subprocess.PIPE, text=True) as process:
        peak_bytes, children = 0, Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while process.poll() is None:
            try:
                ids = process.pid, *children.read_text().split()
                texts = [Path(f"/proc/{id}/status").read_text() for id in ids]
            except OSError:  # one has just ended
                continue
            sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", "".join(texts))
            peak_bytes = max(peak_bytes, 1024 * sum(map(int, sizes)))
            time.sleep(0.02)
        output = process.stdout.read()
    assert process.returncode == 0
    return output, peak_bytes / parse_bytes(re.search(r"at most (\S+ \w+)", output)[1].replace(" ", ""))


def test_the_command_saves_a_model_that_the_python_api_opens(tiny, tmp_path, capfd):
    target = tmp_path / "new" / "saved"
    flags = "--load_in_low_bit", "NF4", "--group-size", 32, "--calibrate", "--threads", 1
    output, share_of_estimate = run_measured(tiny, *flags, "-o", target)
    assert 0.4 < share_of_estimate < 1
    assert "Calibrating: 100%" in capfd.readouterr().err
    assert "in nf4, groups of 32" in output
    assert (target / "tokenizer.json").read_bytes() == (tiny / "tokenizer.json").read_bytes()
    held_out = texts_of(tiny).python_manual()
    exact = log_probabilities(transformers.AutoModelForCausalLM.from_pretrained(tiny), held_out)
    measured = divergence(exact, log_probabilities(AutoModelForCausalLM.load_low_bit(target), held_out))
    assert float(re.search(r"KL divergence: (\S+)", output)[1]) == pytest.approx(measured, rel=0.05)


def test_a_calibrated_rotated_model_with_mixed_bits_opens_everywhere_and_can_be_made_again(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 256, "vocab_size": 4000, "tie_word_embeddings": True}
    write_checkpoint(folder := tmp_path / "float", max_position_embeddings=LENGTH, **sizes)
    words = [
        str(add_tokenizer(folder)),
        "--load-in-low-bit",
        "rot4",
        "--calibrate",
        "-o",
        str(tmp_path / "saved"),
    ]
    assert [subprocess.run([*COMMAND, *words]).returncode for _ in range(2)] == [0, 0]
    described = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    assert (described["embedding"]["format"], bool(described["matrices"])) == ("fp6", True)
    model, sequences = AutoModelForCausalLM.load_low_bit(tmp_path / "saved"), [list(range(5, 45))]
    model.save_low_bit(tmp_path / "again")
    served, again = (served_log_probabilities(tmp_path / name, sequences) for name in ("saved", "again"))
    assert torch.equal(served, again)
    exact = log_probabilities(transformers.AutoModelForCausalLM.from_pretrained(folder), sequences)
    assert divergence(log_probabilities(model, sequences), served) < 0.1 * divergence(exact, served)


def test_ctrl_c_ends_both_processes_and_keeps_the_earlier_model(tiny, tmp_path):
    make_engine(tiny, "sym_int8", save_path=tmp_path / "saved")
    before = contents(tmp_path)
    words = [*COMMAND, tiny, "--load-in-low-bit", "sym_int4", "--calibrate", "-o", tmp_path / "saved"]
    words.append("--overwrite")
    with subprocess.Popen(
        words,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background request ignores it
    ) as process:
        next(line for line in process.stderr if line.startswith("Sampling"))
        (child,) = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, child.is_running(), contents(tmp_path)) == (130, False, before)


@pytest.fixture
def refused(tiny, tmp_path, capsys, monkeypatch):
    """Runs the command in `tmp_path`, where it must change nothing, and gives its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(*words, model=tiny, status=2):
        before = contents(tmp_path)
        assert (
            main(["quantize", str(model), "--load-in-low-bit", "sym_int4", "-o", "saved", *words]) == status
        )
        output, error = capsys.readouterr()
        assert (output, contents(tmp_path)) == ("", before)
        return error

    return run


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n" * 500, "binary"),
        (b"words\0" * 500, "binary"),
        ("café ".encode("latin-1") * 500, "old encoding"),
        (b"a" * 511, "has 511 tokens, and calibration needs 512"),
    ],
    ids=["missing", "empty", "blank", "image", "nul", "latin-1", "short"],
)
def test_an_unusable_text_is_refused(data, words, refused):
    if data is not None:
        Path("text").write_bytes(data)
    assert words in refused("--calibrate", "text")


def test_a_model_that_is_not_in_floats_is_refused(tiny, tmp_path, refused):
    make_engine(tiny, "nf4", save_path=tmp_path / "ours")
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": -1}
    edit_json(linked_copy(tiny, tmp_path / "gptq") / "config.json", quantization_config=gptq)
    Path("model.gguf").write_bytes(b"GGUF")
    assert "already quantized (nf4)" in refused(model="ours")
    assert "already quantized (gptq)" in refused(model="gptq")
    assert "is a GGUF file" in refused(model="model.gguf")
    assert "not a low-bit format" in refused("--load-in-low-bit", "bf16")


def test_another_models_tokenizer_is_refused(small_model, refused):
    assert "the model has only 301" in refused("--tokenizer", str(small_model))


def test_an_unusable_folder_is_refused(tiny, tmp_path, refused):
    Path("config.json").write_text("{}")
    Path("link").symlink_to("nowhere")
    assert "holds another model" in refused("-o", str(tiny))
    assert "(config.json)" in refused("-o", ".")
    assert "is a file" in refused("-o", "config.json/saved")
    for folder in ("/proc/saved", "link", "x" * 300):
        assert "Cannot save to" in refused("-o", folder)


def test_a_run_that_would_not_fit_is_refused_before_it_needs_the_weights(tiny, tmp_path, refused):
    config = json.loads((tiny / "config.json").read_text()) | {"intermediate_size": 30_000}
    Path("config.json").write_text(json.dumps(config))
    error = refused("--calibrate", "--memory-limit", "2GiB", model=".", status=3)
    assert "--memory-limit offers 2" in error
    assert "leave out --calibrate" in error


def test_short_memory_samples_fewer_sequences_at_a_time(small_model):
    def planned(limit_bytes):
        model, precision = read_model_spec(small_model / "config.json"), RequestedPrecision("sym_int4")
        return plan_quantizing(model, precision, Budget(None, limit_bytes), 2, calibrates=True, samples=True)

    roomy = planned(8 * GIB)
    tight = planned(roomy.peak_bytes - 1)
    assert tight.fits
    assert tight.engine.limits.max_num_seqs == roomy.engine.limits.max_num_seqs - 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_text_reads_the_same_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "text").write_text("Grüße\n世界\n", encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == "Grüße\n世界\n"


def texts_of(folder, template=None):
    return Texts(Tokenizer(ModelSource(str(folder)), template, False), LENGTH)


@pytest.mark.parametrize(("lines", "counts"), [(64, (7, 1)), (100_000, (64, 8))])
def test_a_text_is_used_from_end_to_end_and_measured_on_a_part_that_is_held_out(lines, counts, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    parts = texts_of(tiny).split("".join(f"{line:07}\n" for line in range(lines)), Path("text"))
    assert tuple(map(len, parts)) == counts
    seen, unseen = ([int(n) for tokens in part for n in tokenizer.decode(tokens).split()] for part in parts)
    assert seen[0] == 0
    assert max(seen) < min(unseen)
    assert max(unseen) > 0.95 * lines


def test_sequences_begin_as_the_models_prompts_do(tmp_path):
    add_tokenizer(tmp_path, bos_token="<s>", add_bos_token=True)
    texts = texts_of(tmp_path, "{{ bos_token }}Q:{{ messages[0].content }}.")
    assert {(tokens[0], len(tokens)) for tokens in texts.python_manual()} == {(256, LENGTH)}
    openings = transformers.AutoTokenizer.from_pretrained(tmp_path).batch_decode(texts.openings())
    assert all(opening.startswith("<s>") for opening in openings)
    assert openings.count("<s>Q:") == 20


@pytest.mark.slow
def test_calibrated_sym_int4_has_at_most_seven_tenths_of_the_divergence_of_q4_0(small_model, tmp_path):
    _, share_of_estimate = run_measured(
        small_model, "--load-in-low-bit", "sym_int4", "--calibrate", "-o", tmp_path
    )
    assert 0.6 < share_of_estimate < 1
    tokens = transformers.AutoTokenizer.from_pretrained(small_model).encode(MANUAL[:8000])
    sequences = torch.tensor(tokens[:1020]).view(4, -1).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    exact = log_probabilities(model, sequences)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else "Q4_0"]
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    plain = divergence(exact, log_probabilities(model, sequences))
    assert divergence(exact, served_log_probabilities(tmp_path, sequences)) <= 0.7 * plain
