"""Sampling one row of logits, by sorting."""

import torch
from torch import Tensor

from xpu_llm.backends.ops import NO_TOKEN, SamplingRows


def sample_row(logits: Tensor, rows: SamplingRows, row: int) -> int:
    if not logits.isfinite().all():
        return NO_TOKEN
    if rows.given_token[row] >= 0:
        return int(rows.given_token[row])
    biased = slice(int(rows.bias_count[row]))
    logits = logits.index_add(0, rows.bias_tokens[row, biased], rows.bias_values[row, biased])
    logits = _penalized(logits, rows, row).nan_to_num()  # finite, so that it stays above a masked one
    if rows.has_mask[row]:
        tokens = torch.arange(len(logits))
        logits = logits.masked_fill(rows.mask[row, tokens // 32] >> tokens % 32 & 1 == 0, -torch.inf)
    if rows.temperature[row] == 0:
        return int(logits.argmax())

    if (deviations := float(rows.top_n_sigma[row])) > 0:
        least = logits.max() - deviations * logits[logits > -torch.inf].double().std(correction=0)
        logits = logits.masked_fill(logits < least, -torch.inf)
    if 0 < (top_k := int(rows.top_k[row])) < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    probabilities = (logits.double() / rows.temperature[row]).softmax(0)
    least = rows.min_p[row] * probabilities.max()
    if rows.top_p[row] < 1:
        ordered = probabilities.sort(descending=True).values
        least = least.maximum(ordered[(ordered.cumsum(0)[:-1] < rows.top_p[row]).sum()])
    mass = probabilities.masked_fill(probabilities < least, 0).cumsum(0)
    return int(torch.searchsorted(mass, rows.uniform[row] * mass[-1], right=True))


def _penalized(logits: Tensor, rows: SamplingRows, row: int) -> Tensor:
    history = rows.history[row, : int(rows.history_length[row])]
    seen = history.bincount(minlength=len(logits)) > 0
    counts = history[int(rows.prompt_length[row]) :].bincount(minlength=len(logits))
    repetition = rows.repetition_penalty[row]
    logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - (rows.presence_penalty[row] * (counts > 0) + rows.frequency_penalty[row] * counts)
