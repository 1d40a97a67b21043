"""Encoders and decoders without a head, beside transformers."""

import random

import numpy
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import ODD_SHAPE
from tests.support.engines import make_engine, run_requests
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.run import ParallelConfig
from xpu_llm.ipc.messages import EngineRequest

MODES = {
    "first": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "last": lambda states: states[-1],
}
TEXTS = [
    (random.Random(n).choices(range(2, 301), k=n), mode)
    for n, mode in zip((1, 70, 9, 33, 128, 17), [*MODES] * 2, strict=True)
]
SIZES = {"max_model_len": 128, "max_num_batched_tokens": 140}


def write(folder, family, kind=transformers.AutoModel):
    torch.manual_seed(0)
    shape = {
        key: value for key, value in ODD_SHAPE.items() if family == "qwen3" or key != "num_key_value_heads"
    }
    model = kind.from_config(transformers.AutoConfig.for_model(family, **shape)).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_("norm.weight" in name.lower(), 0.15)
    model.save_pretrained(folder)
    return model.base_model


@torch.no_grad()
def largest_error(model, engine):
    is_encoder = model.config.model_type != "qwen3"
    requests = [
        EngineRequest(text, 0, pooling=mode, second_text=5 if len(text) % 2 else None) for text, mode in TEXTS
    ]
    errors = []
    for request, result in zip(requests * 2, run_requests(engine, requests * 2), strict=True):
        types = (torch.arange(len(request.prompt))[None] >= (request.second_text or 999)).long()
        more = {"token_type_ids": types} if is_encoder else {}
        expected = MODES[request.pooling](model(torch.tensor([request.prompt]), **more).last_hidden_state[0])
        assert result.finish_reason
        errors.append(abs(numpy.frombuffer(result.pooled, numpy.float32) - expected.numpy()).max())
    return max(errors)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("bert", transformers.AutoModel),
        ("bert", transformers.AutoModelForSequenceClassification),
        ("xlm-roberta", transformers.AutoModelForMaskedLM),
        ("roberta", transformers.AutoModel),
        ("qwen3", transformers.AutoModel),
    ],
)
def test_packed_texts_equal_transformers(tmp_path, family, kind):
    assert largest_error(write(tmp_path, family, kind), make_engine(tmp_path, **SIZES)) < 1e-4


def test_an_old_checkpoint_has_gamma_and_beta(tmp_path):
    model, path = write(tmp_path, "bert"), tmp_path / "model.safetensors"
    tensors = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for n, t in load_file(path).items()
    }
    save_file(tensors, path)
    assert largest_error(model, make_engine(tmp_path, **SIZES)) < 1e-4


@pytest.mark.parametrize("swaps", [False, True])
def test_a_decoder_pools_across_steps_and_a_small_cache(tmp_path, swaps):
    sizes = SIZES | {"max_num_batched_tokens": 20, "kv_blocks": 9, "swaps": swaps}
    assert largest_error(write(tmp_path, "qwen3"), make_engine(tmp_path, **sizes)) < 1e-4


@pytest.mark.parametrize("split", [{"tensor": 2}, {"pipeline": 2}])
def test_an_encoder_on_several_ranks(tmp_path, split):
    assert (
        largest_error(write(tmp_path, "bert"), make_split_engine(tmp_path, ParallelConfig(**split), **SIZES))
        < 1e-4
    )


@pytest.mark.parametrize("backend", ["reference", pytest.param("opencl", marks=pytest.mark.slow)])
def test_an_encoder_on_other_backends(tmp_path, backend, caplog):
    assert largest_error(write(tmp_path, "bert"), make_engine(tmp_path, backend=backend, **SIZES)) < 1e-3
    assert "Warning" not in caplog.text
