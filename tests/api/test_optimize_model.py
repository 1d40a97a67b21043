import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.lowbit import formats, relative_error, round_like
from xpu_llm import InputError, optimize_model
from xpu_llm.optimize import load_low_bit, low_memory_init


def network():
    shared = nn.Linear(45, 45, bias=False)
    return nn.Sequential(
        nn.Linear(70, 45), nn.BatchNorm1d(45), shared, nn.ReLU(), shared, nn.Linear(45, 3)
    ).eval()


def pair(floats, **arguments):
    model = optimize_model(copy.deepcopy(floats), **arguments)
    return model, round_like(floats, model)


def test_a_plain_network_converts_saves_and_loads_into_an_empty_one(tmp_path):
    (model, floats), x = pair(network(), low_bit="nf4", group_size=32), torch.randn(5, 70)
    assert model[2].packed is model[4].packed
    assert relative_error(model(x), floats(x).detach()) < 0.02
    model.save_low_bit(tmp_path)
    with low_memory_init():
        empty = network()
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert not nn.Linear(1, 1).weight.is_meta
    for target in (empty, network(), model):
        assert torch.equal(load_low_bit(target, tmp_path)(x), model(x))


@pytest.mark.parametrize("shape", [(70,), (0, 70), (2, 3, 4, 70), (700, 70)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_layer_takes_what_torchs_takes(shape, dtype):
    layer, floats = pair(nn.Linear(70, 33), low_bit="fp8_e4m3")
    x = torch.randn(*shape[:-1], 140)[..., ::2].to(dtype)
    assert_close(layer.to(dtype)(x), floats(x.float()).to(dtype), atol=0.02, rtol=0.02)


def test_wrong_inputs_are_errors_and_not_stray_reads(llama):
    from xpu_llm.transformers import AutoModelForCausalLM

    with pytest.raises(RuntimeError, match=r"takes floats \[\.\.\., 70\]"):
        optimize_model(nn.Linear(70, 3))(torch.randn(2, 35))
    for token in (301, -1):
        with pytest.raises(IndexError, match="outside the vocabulary"):
            AutoModelForCausalLM.from_pretrained(llama, load_in_4bit=True)(torch.tensor([[token]]))


def test_code_that_reads_the_weight_itself_still_works():
    floats = nn.TransformerEncoderLayer(64, 4, 1024, batch_first=True).eval()
    (model, floats), x = pair(floats), torch.randn(2, 5, 64)
    with torch.no_grad():
        assert 0 < relative_error(model(x), floats(x)) < 0.02
    assert torch.equal(model.linear1.weight.data, floats.linear1.weight.data)
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        model.linear1.weight.zero_()


def test_gradients_pass_through():
    (layer, floats), x = pair(nn.Linear(70, 33)), torch.randn(2, 4, 70, requires_grad=True)
    upstream = torch.randn(2, 4, 33)
    assert_close(*(torch.autograd.grad(m(x), [x, m.bias], upstream) for m in (layer, floats)))


def test_a_state_dict_moves_between_models():
    source, x = optimize_model(floats := network(), "sym_int5"), torch.randn(5, 70)
    assert source is floats
    (target := optimize_model(network(), "sym_int5")).load_state_dict(source.state_dict())
    assert torch.equal(target(x), source(x))
    with pytest.raises(RuntimeError, match="sym_int4"):
        optimize_model(network()).load_state_dict(source.state_dict())


def test_a_refused_call_leaves_the_model_as_it_was():
    model = network()
    for arguments, error in (
        ({"low_bit": "q6_k"}, "nearest is fp6"),
        ({"imatrix": "x"}, "imatrix"),
        ({"fast": 1}, "fast"),
    ):
        with pytest.raises((InputError, TypeError), match=error):
            optimize_model(model, **arguments)
    assert not formats(model)
    with pytest.raises(InputError, match="low-bit layers already"):
        optimize_model(optimize_model(model))
    with pytest.raises(InputError, match="meta device"):
        optimize_model(network().to("meta"))


def test_weights_outside_linear_layers_are_named():
    with pytest.warns(UserWarning, match=r"stay in floats.*0\.weight"):
        optimize_model(nn.Sequential(nn.Conv1d(64, 64, 3), nn.Linear(8, 8)))
