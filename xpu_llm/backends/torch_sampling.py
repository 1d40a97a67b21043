"""The default for drawing a token, in plain torch."""

import torch
from torch import Tensor

from xpu_llm.backends.ops import SamplingRows


def sampled(logits: Tensor, rows: SamplingRows, known: SamplingRows, row: int) -> Tensor:
    """`known` is what the host has of `rows`."""
    values = _penalized(_biased(logits, rows, known, row), rows.history[row], known, row)
    return _draw(_masked(values, rows.mask[row]) if known.has_mask[row] else values, known, row)


def _biased(logits: Tensor, rows: SamplingRows, known: SamplingRows, row: int) -> Tensor:
    if not (count := int(known.bias_count[row])):
        return logits
    return logits.index_add(0, rows.bias_tokens[row, :count], rows.bias_values[row, :count])


def _masked(logits: Tensor, mask: Tensor) -> Tensor:
    bits = mask[:, None] >> torch.arange(32, dtype=torch.int32, device=mask.device) & 1
    # A penalty may have overflowed, and an allowed token must stay above the others.
    return torch.where(bits.flatten()[: len(logits)] > 0, logits.nan_to_num(), -torch.inf)


def _penalized(logits: Tensor, history: Tensor, known: SamplingRows, row: int) -> Tensor:
    def occurrences(tokens: Tensor) -> Tensor:
        return torch.zeros_like(logits).index_add_(0, tokens, logits.new_ones(len(tokens)))

    if not (length := int(known.history_length[row])):
        return logits
    repetition = float(known.repetition_penalty[row])
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(occurrences(history[:length]) > 0, repeated, logits)
    in_reply = occurrences(history[int(known.prompt_length[row]) : length])
    return logits - (
        float(known.presence_penalty[row]) * (in_reply > 0) + float(known.frequency_penalty[row]) * in_reply
    )


def _draw(logits: Tensor, known: SamplingRows, row: int) -> Tensor:
    temperature, top_k, top_p = float(known.temperature[row]), int(known.top_k[row]), float(known.top_p[row])
    if temperature == 0:
        return logits.argmax()
    weights = ((logits - logits.max()) / max(temperature, 1e-30)).exp()
    if (deviations := float(known.top_n_sigma[row])) > 0:
        gaps = torch.where(logits > -torch.inf, logits.max() - logits, torch.nan)
        deviation = (gaps - gaps.nanmean()).square().nanmean().sqrt()
        weights = torch.where(gaps > deviations * deviation, 0, weights)
    if 0 < top_k < len(logits):
        weights = torch.where(logits >= logits.topk(top_k).values[-1], weights, 0)
    if top_p < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        last_kept = (mass[:-1] < top_p * mass[-1]).sum(0, keepdim=True)
        weights = torch.where(weights >= ordered.index_select(0, last_kept), weights, 0)
    weights = torch.where(weights >= float(known.min_p[row]), weights, 0)
    mass = weights.cumsum(0)
    reached = (weights > 0) & (mass - weights <= float(known.uniform[row]) * mass[-1])
    return torch.where(reached, torch.arange(len(logits), device=logits.device), 0).max()
