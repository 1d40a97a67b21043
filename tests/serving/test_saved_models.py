"""What the server saves the Python API opens, and the other way round."""

import json

import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import make_engine, run_requests
from tests.support.lowbit import IDS, logits
from tests.support.servers import serving
from xpu_llm.cli.main import main
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.transformers import AutoModelForCausalLM

REQUEST = {"prompt": [5, 6, 7], "seed": 1, "ignore_eos": True, "logprobs": 1}


def test_a_server_saves_what_it_serves(small_model, tmp_path):
    source, saved = tmp_path / "source", tmp_path / "new/saved"
    write_checkpoint(source, "qwen2", torch.bfloat16, tie_word_embeddings=True)
    low_bit = ("--load-in-low-bit", "asym_int5", "--group-size", 64)
    with serving(source, "--tokenizer", small_model, *low_bit, "--low-bit-save-path", saved) as server:
        expected = server.http.post("/v1/completions", json=REQUEST).json()["choices"]
    direct = AutoModelForCausalLM.from_pretrained(source, load_in_low_bit="asym_int5", group_size=64)
    assert torch.equal(logits(AutoModelForCausalLM.load_low_bit(saved)), logits(direct))
    with serving("--model", "/gone/original", "--low-bit-model-path", saved, *low_bit) as server:
        reply = server.http.post("/v1/completions", json=REQUEST).json()
        assert (reply["model"], reply["choices"]) == ("/gone/original", expected)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"mixed_precision": False},
        {"modules_to_not_convert": ["lm_head", "1.self_attn.k_proj", "gate"]},
        {"load_in_low_bit": "fp16", "dtype": "float32"},
    ],
    ids=str,
)
def test_the_engine_runs_what_the_api_saved_in_the_planned_memory(tmp_path, capsys, arguments, tied):
    write_checkpoint(tmp_path / "source", tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "source", load_in_4bit=True, **arguments)
    model.save_low_bit(saved := tmp_path / "saved")
    engine = make_engine(saved, None)
    (result,) = run_requests(engine, [EngineRequest(IDS[0].tolist(), 0, top_logprobs=0, scores_prompt=True)])
    expected = logits(model)[0, :-1].log_softmax(1).gather(1, IDS[0, 1:, None])[:, 0]
    assert (torch.tensor([token.logprob for token in result.scored]) - expected).abs().mean() < 0.06

    assert main(["plan", str(saved), "--device", "cpu", "--json"]) == 0
    held = sum(slab.matrix.storage.nbytes for (slab,) in engine._runner.decoder.slabs.values())
    assert json.loads(capsys.readouterr().out)["per_device"]["weights_bytes"] == pytest.approx(held, rel=0.03)


def test_flags_that_cannot_be_followed_are_named_before_loading(tmp_path, capsys):
    source, saved = tmp_path / "source", tmp_path / "saved"
    write_checkpoint(source)
    AutoModelForCausalLM.from_pretrained(source, load_in_4bit=True).save_low_bit(saved)
    for flags, message in (
        (f"{saved} --load-in-low-bit nf4", "already quantized (sym_int4)"),
        (f"{saved} --low-bit-save-path {tmp_path}/again", "low-bit already"),
        (f"--low-bit-model-path {source}", "not a saved low-bit model"),
        (f"{source} --low-bit-save-path {tmp_path}/new", "needs a format"),
        (f"{source} --load-in-low-bit nf4 --low-bit-save-path {source}", "holds another model"),
        (f"{source} --load-in-low-bit q5_k", "nearest is asym_int5"),
    ):
        assert main(["serve", "--device", "cpu", "--port", "0", *flags.split()]) == 2
        assert message in capsys.readouterr().err
