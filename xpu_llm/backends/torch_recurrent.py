"""The recurrent mixer in plain torch, for a run of one sequence's tokens at a time."""

import torch
from torch import Tensor

from xpu_llm.layers.gated_delta_net import GatedDeltaNet

CHUNK_TOKENS = 32


def convolve(x: Tensor, taps: Tensor, out: Tensor, tail: Tensor, tokens: slice) -> Tensor:
    inputs, length = torch.cat([tail, x[tokens]]), tokens.stop - tokens.start
    total = inputs[:length] * taps[:, 0]
    for tap in range(1, taps.shape[1]):
        total.addcmul_(inputs[tap : tap + length], taps[:, tap])
    out[tokens] = torch.nn.functional.silu(total)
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


def _unit_rows(heads: Tensor, spec: GatedDeltaNet) -> Tensor:
    """As [token, value head, 1, dimension]."""
    heads = heads.unflatten(1, (spec.key_heads, 1, -1))
    heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return heads.repeat_interleave(spec.value_heads // spec.key_heads, 1)
