"""The recurrent mixers, a token at a time."""

from collections.abc import Callable
from ctypes import c_int64

import torch
from torch import Tensor

from xpu_llm.backends.ops import NO_BLOCK, StateBatch
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.mamba2 import Mamba2


def scan(
    batch: StateBatch, states: Tensor, advance: Callable[[Tensor, int], Tensor], progress: c_int64
) -> None:
    """`advance` gives the state after a token."""
    for sequence in range(int(batch.sequence_count)):
        source = int(batch.sources[sequence])
        state = torch.zeros(states.shape[1:]) if source == NO_BLOCK else states[source].float()
        for token in range(*batch.query_starts[sequence : sequence + 2].tolist()):
            state = advance(state, token)
            if batch.snapshots[token] != NO_BLOCK:
                states[batch.snapshots[token]] = state
            progress.value += 1
        states[batch.targets[sequence]] = state


def delta_step(
    spec: GatedDeltaNet, state: Tensor, qkv: Tensor, rates: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The state after one token, as [head, key, value], and the token's output."""
    query, key, value = qkv.split([spec.key_width, spec.key_width, spec.value_width])
    query, key = (_unit(heads.view(spec.key_heads, -1), spec) for heads in (query, key))
    (write, step), (log_rate, offset) = rates.view(2, -1, 1, 1), decay.view(2, -1, 1, 1)
    state = state * torch.exp(-log_rate.exp() * torch.nn.functional.softplus(step + offset))
    held = (key * state).sum(1, keepdim=True)
    state = state + key * (value.view(held.shape) - held) * write.sigmoid()
    return state, (query * state).sum(1).flatten() * spec.key_dim**-0.5


def selective_step(
    spec: Mamba2, state: Tensor, x: Tensor, steps: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Likewise."""
    value, key, query = x.split([spec.value_width, spec.key_width, spec.key_width])
    key, query = (
        row.view(spec.groups, -1, 1).repeat_interleave(spec.heads // spec.groups, 0) for row in (key, query)
    )
    (log_rate, offset, skip), value = decay.view(3, -1, 1, 1), value.view(spec.heads, 1, -1)
    step = torch.nn.functional.softplus(steps.view(-1, 1, 1) + offset)
    state = state * torch.exp(-log_rate.exp() * step) + key * value * step
    return state, ((query * state).sum(1, keepdim=True) + skip * value).flatten()


def _unit(heads: Tensor, spec: GatedDeltaNet) -> Tensor:
    """As a column for each value head."""
    heads = heads * (heads.square().sum(1, keepdim=True) + 1e-6).rsqrt()
    return heads.repeat_interleave(spec.value_heads // spec.key_heads, 0).unsqueeze(2)
