"""The experts against the reference, which tests/models compares with transformers."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.ops import REFERENCE, UNTOUCHED, every_format, experts, ints, output
from xpu_llm.layers.moe import ClampedSwiglu, MoE, Routing
from xpu_llm.quant.formats import FORMATS, SYM_INT4

FLOAT32 = FORMATS["float32"]


@pytest.mark.parametrize(
    ("spec", "activation"),
    [
        (MoE(5, 5, 2, 37, shared_width=1), "silu"),
        (MoE(19, 19, 7, 16, renormalizes=False), "gelu_tanh"),
        (MoE(1, 1, 1, 3), "silu"),
        (MoE(5, 5, 2, 37, bias=True, swiglu=ClampedSwiglu(1.702, 0.8)), "silu"),
        (MoE(5, 5, 2, 70, is_gated=False), "relu"),
    ],
)
def test_any_routing(backend, spec, activation):
    for tokens, spread in ((0, 1), (1, 1), (9, 1), (150, 0), (70, 50)):  # with 0 all tie, and take the first
        x, scores = torch.randn(tokens, 40), spread * torch.randn(tokens, spec.scores)
        assert_close(*(experts(b, spec, FLOAT32, x, scores, activation) for b in (backend, REFERENCE)))


@pytest.mark.parametrize("weighs_inputs", [False, True])
def test_with_a_routing_the_scores_are_the_weights(backend, weighs_inputs):
    spec = MoE(6, 4, 2, 24, first_held=1, routing=Routing(), weighs_inputs=weighs_inputs)
    for tokens in (1, 9, 70):
        x, scores = torch.randn(tokens, 40), torch.randn(tokens, 6)
        scores.scatter_(1, torch.rand(tokens, 6).topk(4).indices, -torch.inf)
        assert_close(*(experts(b, spec, FLOAT32, x, scores) for b in (backend, REFERENCE)))


def routed(backend, spec, logits):
    generator, out = torch.Generator().manual_seed(0), output(*logits.shape)
    offsets, scales = (
        0.2 * torch.randn(spec.count, generator=generator) if wanted else None
        for wanted in (spec.routing.has_offsets, spec.routing.has_scales)
    )
    backend.route(ints(len(logits)), logits, spec, offsets, scales, out)
    return out


every_routing = pytest.mark.parametrize(
    "spec",
    [
        MoE(5, 5, 1, 8, renormalizes=False, routing=Routing()),
        MoE(19, 19, 7, 8, routing=Routing(has_offsets=True, epsilon=0.1, factor=2.5)),
        MoE(150, 150, 8, 8, routing=Routing(has_offsets=True, groups=6, kept_groups=2)),
        MoE(21, 21, 4, 8, routing=Routing(uses_softmax=True, logit_scale=0.3, has_scales=True)),
    ],
)


@every_routing
def test_route(backend, spec):
    logits = torch.randn(9, spec.count) * torch.tensor([0, 10, *[1] * 7])[:, None]  # with 0 all tie
    ours = routed(backend, spec, logits)
    assert_close(ours, routed(REFERENCE, spec, logits))
    assert (ours[:9].isfinite().sum(1) == spec.active).all()
    assert (ours[9:] == UNTOUCHED).all()


@every_routing
def test_logits_that_are_not_numbers_give_such_weights(backend, spec):
    logits = torch.randn(3, spec.count)
    logits[1] = torch.nan
    assert routed(backend, spec, logits)[:3].isnan().any(1).tolist() == [False, True, False]


@every_format
def test_every_format(backend, format):
    spec = MoE(3, 3, 2, 40)
    for tokens in (1, 20):
        x, scores = torch.randn(tokens, 72), torch.randn(tokens, 3)
        ours, theirs = (experts(b, spec, format, x, scores)[:tokens] - 1 for b in (backend, REFERENCE))
        # The CPU rounds the inputs of both products to 8 bits.
        assert (ours - theirs).norm() / theirs.norm() < (0.02 if format.group_size else 1e-5)


@pytest.mark.parametrize("poisoned", [slice(None), slice(2, 3)])
def test_scores_that_are_not_numbers_spoil_their_token_only(backend, poisoned):
    scores = torch.randn(3, 6)
    scores[1, poisoned] = torch.nan
    out = experts(backend, MoE(6, 6, 2, 32), SYM_INT4, torch.randn(3, 64), scores)
    assert out[:3].isfinite().any(dim=1).tolist() == [True, False, True]


@pytest.mark.parametrize("tokens", [1, 40])
def test_only_the_held_experts_add(backend, tokens):
    x, scores = torch.randn(tokens, 40), torch.randn(tokens, 7)
    for first, held in ((0, 3), (3, 1), (4, 3)):
        spec = MoE(7, held, 2, 24, first_held=first)
        ours, theirs = (experts(b, spec, FLOAT32, x, scores) for b in (backend, REFERENCE))
        assert_close(ours, theirs)
        is_chosen = torch.isin(scores.topk(2).indices, torch.tensor(spec.held_range)).any(1)
        assert torch.equal((ours[:tokens] != 1).any(1), is_chosen)
