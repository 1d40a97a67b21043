"""GPTQ's two formats differ by one in their zeros, and tools have mixed up their labels."""

import pytest
import torch

from tests.support.built_checkpoints import build
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.engines import make_engine
from tests.support.lowbit import logits
from tests.support.quantized import EVEN_SHAPE, dequantized
from tests.support.quantized_checks import assert_holds
from xpu_llm import InputError
from xpu_llm.transformers import AutoModelForCausalLM

MISTAKES = [("gptq_v2", "gptq"), ("gptq", "gptq_v2")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("source"), **EVEN_SHAPE)
    return folder


def config(bits, sym, label):
    return {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": sym, "checkpoint_format": label}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("real", "label"), MISTAKES)
def test_a_symmetric_checkpoint_is_read_rightly_whatever_its_label(source, tmp_path, bits, real, label):
    build(source, tmp_path, config(bits, True, real))
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path))
    edit_json(tmp_path / "config.json", quantization_config=config(bits, True, label))
    assert_holds(tmp_path, dequantized(tmp_path))
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize(("real", "label"), MISTAKES)
def test_an_asymmetric_one_with_the_wrong_label_is_refused(source, tmp_path, real, label):
    build(source, tmp_path, config(4, False, real))
    edit_json(tmp_path / "config.json", quantization_config=config(4, False, label))
    for load in (lambda folder: make_engine(folder, None), AutoModelForCausalLM.from_pretrained):
        with pytest.raises(InputError, match=f'Set "checkpoint_format": "{real}"'):
            load(tmp_path)
