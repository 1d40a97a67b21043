"""gpt-oss as it is published: its experts in MXFP4, and the rest in floats."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.built_checkpoints import edit_tensors
from tests.support.checkpoints import edit_json
from tests.support.engines import make_engine
from tests.support.families import write_model
from tests.support.plans import planned
from tests.support.quantized_checks import typical_error
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.memory.buffer import Kind

PUBLISHED_BYTES = 13_761_264_768  # total_size in gpt-oss-20b's index
SPARED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@pytest.fixture
def model(tmp_path):
    """In floats, with the experts as transformers decodes them. A row has an odd number of blocks."""
    model = write_model(tmp_path, "gpt_oss", hidden_size=96, intermediate_size=160)

    def pack(tensors):
        for name, weight in model.named_parameters():
            if name.endswith(("gate_up_proj", "down_proj")):
                experts, columns, rows = tensors.pop(name).shape
                blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
                scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(tmp_path, pack)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": SPARED}
    edit_json(tmp_path / "config.json", quantization_config=config)
    return model


@pytest.mark.parametrize(
    ("backend", "bound"),
    [
        ("reference", 1e-4),
        ("cpu", 0.02),
        *(pytest.param(b, 0.02, marks=pytest.mark.slow) for b in ("opencl", "triton")),
    ],
)
def test_it_agrees_with_transformers(tmp_path, model, backend, bound):
    assert typical_error(tmp_path, model, backend) < bound


def test_the_rest_can_be_rotated(tmp_path, model):
    assert (
        typical_error(tmp_path, model, "cpu", "rot6") < typical_error(tmp_path, model, "cpu", "sym_int4") / 2
    )


def test_the_rest_can_be_quantized(tmp_path, model):
    assert (
        typical_error(tmp_path, model, "reference")
        < typical_error(tmp_path, model, "reference", "sym_int8")
        < 0.05
    )
    spec, words = read_model_spec(tmp_path / "config.json"), "--device cpu --max-model-len 64"
    sizes = [
        planned(spec, words + more).device.by_kind[Kind.WEIGHTS]
        for more in ("", " --load-in-low-bit sym_int8")
    ]
    assert sizes[1] < 0.6 * sizes[0]


def test_the_published_model_keeps_its_size():
    held = planned("openai/gpt-oss-20b", "--device arc-pro-b60").device.by_kind[Kind.WEIGHTS]
    assert held == pytest.approx(PUBLISHED_BYTES, rel=0.005)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "lacks the tensor .*down_proj_scales"),
        (lambda tensors, name: tensors[name].fill_(255), "NaN"),
        (lambda tensors, name: tensors.update({name: tensors[name][1:].clone()}), "implies U8"),
    ],
)
def test_a_damaged_one_is_named(tmp_path, model, change, message):
    edit_tensors(tmp_path, lambda tensors: change(tensors, "model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(InputError, match=message):
        make_engine(tmp_path, None)
