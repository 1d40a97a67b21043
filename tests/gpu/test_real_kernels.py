"""The products in 16-bit floats on the GPU in this machine. The conformance suite has them in float32."""

import pytest
import torch

from tests.support.candidates import PRESENT_GPU, CandidateBackend
from tests.support.ops import REFERENCE, experts, linear, matrix
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import FORMATS

pytestmark = pytest.mark.skipif(PRESENT_GPU is None, reason="needs a GPU")
BOUNDS = {torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
every_type = pytest.mark.parametrize("dtype", BOUNDS, ids=str)


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    return CandidateBackend("compiled", PRESENT_GPU)


def largest_error(ours, theirs):
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())


@every_type
@pytest.mark.parametrize(
    "name", ["rot3", "rot4", "rot5", "rot6", "sym_int4", "asym_int4", "asym_int5", "sym_int8", "nf4"]
)
def test_linear_in_every_tile(gpu, name, dtype):
    weight = torch.randn(2100, 4288) / 64  # the last tile is ragged both ways
    ours, theirs = (matrix(b, FORMATS[name].at_width(4288), weight) for b in (gpu, REFERENCE))
    x = torch.randn(520, 4288).to(dtype)
    expected = linear(REFERENCE, theirs, x.float())
    for tokens in (2, 19, 70, 520):
        assert largest_error(linear(gpu, ours, x[:tokens])[:tokens], expected[:tokens]) < BOUNDS[dtype]


@pytest.mark.parametrize("name", ["rot4", "rot3", "sym_int4"])
@pytest.mark.parametrize("columns", [3584, 18944])
def test_one_token_at_a_real_models_widths(gpu, name, columns):
    weight, x = torch.randn(70, columns), torch.randn(1, columns)
    ours, theirs = (linear(b, matrix(b, FORMATS[name], weight), x)[:1] for b in (gpu, REFERENCE))
    assert largest_error(ours, theirs) < BOUNDS[torch.float16]


@every_type
@pytest.mark.parametrize("name", ["rot4", "rot5", "sym_int4"])
def test_experts_in_every_tile(gpu, name, dtype):
    spec = MoE(4, 4, 2, 192)
    for tokens in (1, 9, 300):
        x, scores = 3 * torch.randn(tokens, 640).to(dtype), torch.randn(tokens, 4)
        ours = experts(gpu, spec, FORMATS[name], x, scores)[:tokens]
        theirs = experts(REFERENCE, spec, FORMATS[name], x.float(), scores)[:tokens]
        assert largest_error(ours, theirs) < BOUNDS[dtype]
