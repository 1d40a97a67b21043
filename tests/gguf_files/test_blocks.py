import gguf
import numpy as np
import pytest
import torch

from tests.support.gguf_files import Type, quantized
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.gguf.blocks import block_values, blocks_as, has_finite_scales
from xpu_llm.quant.gguf.types import OTHER_TYPE_NAMES, TYPES
from xpu_llm.quant.stored_formats import in_small_groups

VALUES = np.random.default_rng(0).normal(0, 0.05, (9, 768)).astype(np.float32)


def stored(name):
    """The type, its bytes, and their values according to the gguf package."""
    blocks = quantized(VALUES, Type[name])
    truth = torch.from_numpy(gguf.dequantize(blocks, Type[name]))
    return TYPES[Type[name]], torch.from_numpy(blocks.view(np.uint8)), truth


def test_types_have_the_formats_names_and_sizes():
    for number, type in TYPES.items():
        assert (type.name, type.block_columns, type.block_bytes) == (
            Type(number).name,
            *gguf.GGML_QUANT_SIZES[number],
        )
    assert {number: Type(number).name for number in OTHER_TYPE_NAMES} == OTHER_TYPE_NAMES


@pytest.mark.parametrize("name", [type.name for type in TYPES.values()])
def test_values_equal_the_packages_and_keep_their_size(name):
    type, blocks, truth = stored(name)
    assert has_finite_scales(type, blocks)
    assert torch.equal(block_values(type, blocks).float(), truth)
    if type.scheme:
        assert blocks_as(type.scheme.format, type, blocks).shape == blocks.shape
        assert not has_finite_scales(type, torch.full_like(blocks, 255))


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K"])
def test_in_small_groups_they_lose_only_the_rounding_of_scale_and_minimum(name):
    type, blocks, truth = stored(name)
    format = in_small_groups(type.scheme.format)
    held = codec(format).dequantize(blocks_as(format, type, blocks), VALUES.shape[1])
    errors, groups = (held - truth).view(-1, 256), truth.view(-1, 256)
    # Each of the two is off by at most 2^-11 of itself, and neither term exceeds the block's range.
    assert (errors.abs().amax(1) <= 2**-10 * (groups.amax(1) - groups.amin(1))).all()
