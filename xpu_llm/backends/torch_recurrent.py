"""The recurrent mixers in plain torch, for a run of one sequence's tokens at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.mamba2 import Mamba2

CHUNK_TOKENS = 32


def convolve(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    activate: Callable[[Tensor], Tensor],
    out: Tensor,
    tail: Tensor,
    tokens: slice,
) -> Tensor:
    inputs, length = torch.cat([tail, x[tokens]]), tokens.stop - tokens.start
    total = inputs[:length] * taps[:, 0]
    for tap in range(1, taps.shape[1]):
        total.addcmul_(inputs[tap : tap + length], taps[:, tap])
    out[tokens] = activate(total if bias is None else total + bias)
    return inputs[length:]


def delta_rule(
    spec: GatedDeltaNet, qkv: Tensor, rates: Tensor, decay: Tensor, out: Tensor, state: Tensor, tokens: slice
) -> Tensor:
    queries, keys, values = (
        qkv[tokens].float().split([spec.key_width, spec.key_width, spec.value_width], dim=1)
    )
    queries, keys = _unit_rows(queries, spec) * spec.key_dim**-0.5, _unit_rows(keys, spec)
    values = values.unflatten(1, (spec.value_heads, 1, -1))
    writes, steps = rates[tokens].view(-1, 2, spec.value_heads, 1, 1).unbind(1)
    log_rate, offset = decay.view(2, -1, 1, 1).unbind()
    kept, writes = torch.exp(-log_rate.exp() * torch.nn.functional.softplus(steps + offset)), writes.sigmoid()
    for at, token in enumerate(range(tokens.start, tokens.stop)):
        state = state * kept[at]
        state.baddbmm_(keys[at].transpose(1, 2), (values[at] - keys[at] @ state) * writes[at])
        out[token] = (queries[at] @ state).flatten()
    return state


def selective_scan(
    spec: Mamba2, x: Tensor, steps: Tensor, decay: Tensor, out: Tensor, state: Tensor, tokens: slice
) -> Tensor:
    """The chunked form: within a chunk it is an attention whose scores decay."""
    values, keys, queries = x[tokens].float().split([spec.value_width, spec.key_width, spec.key_width], dim=1)
    values = values.unflatten(1, (spec.heads, -1)).transpose(0, 1)  # these three are [head, token, dimension]
    keys, queries = (
        rows.unflatten(1, (spec.groups, -1)).transpose(0, 1).repeat_interleave(spec.heads // spec.groups, 0)
        for rows in (keys, queries)
    )
    log_rate, offset, skip = decay.view(3, -1, 1, 1).unbind()
    step = torch.nn.functional.softplus(steps[tokens].T.unsqueeze(2) + offset)
    logs, written = -log_rate.exp() * step, values * step
    # [head, i, j]: what token i has left of token j. A difference of two running sums would lose digits.
    left = logs.expand(-1, -1, logs.shape[1]).tril(-1).cumsum(1).exp().tril()
    before = logs.cumsum(1).exp()
    mixed = (queries @ keys.transpose(1, 2) * left) @ written + before * (queries @ state) + skip * values
    out[tokens] = mixed.transpose(0, 1).flatten(1)
    return torch.baddbmm(before[:, -1:] * state, keys.transpose(1, 2) * left[:, -1:], written)


def _unit_rows(heads: Tensor, spec: GatedDeltaNet) -> Tensor:
    """As [token, value head, 1, dimension]."""
    heads = heads.unflatten(1, (spec.key_heads, 1, -1))
    heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return heads.repeat_interleave(spec.value_heads // spec.key_heads, 1)
