"""The mean KL divergence of low-bit decoders from their float original, a slice of logits at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xpu_llm.engine.batch_writer import write_sequence
from xpu_llm.engine.sampler import fill
from xpu_llm.models.decoder import Decoder


def final_states(
    decoder: Decoder, sequences: Sequence[Sequence[int]], on_progress: Callable[[float], None]
) -> Tensor:
    """What the head gets, as [sequence, token, width]."""
    states = torch.empty(len(sequences), len(sequences[0]), decoder.model.hidden_size)
    for index, tokens in enumerate(sequences):
        write_sequence(decoder, tokens)
        decoder.run_layers()
        states[index] = decoder.tensors["step.hidden"][: len(tokens)]
        on_progress((index + 1) / len(sequences))
    return states


def mean_divergences(
    original: Decoder,
    original_states: Tensor,
    decoder: Decoder,
    states: Sequence[Tensor],
    on_progress: Callable[[float], None],
) -> list[float]:
    """One for each of `states`, which `decoder`'s head turns into logits."""
    exact_states, sums = original_states.flatten(0, 1), [0.0] * len(states)
    rows_at_a_time = decoder.limits.logit_rows
    for first in range(0, len(exact_states), rows_at_a_time):
        rows = slice(first, first + rows_at_a_time)
        exact = _log_probabilities(original, exact_states[rows])
        for index, others in enumerate(states):
            other = _log_probabilities(decoder, others.flatten(0, 1)[rows])
            sums[index] += float(other.sub_(exact).mul_(exact.exp()).sum().neg())
        on_progress(min(1, rows.stop / len(exact_states)))
    return [total / len(exact_states) for total in sums]


def _log_probabilities(decoder: Decoder, states: Tensor) -> Tensor:
    count, rows, logits = (decoder.tensors[f"head.{name}"] for name in ("count", "rows", "logits"))
    decoder.tensors["step.hidden"][: len(states)] = states
    fill(count, [len(states)])
    fill(rows, range(len(states)))
    decoder.run_head(count, rows, logits)
    return logits[: len(states)].log_softmax(1)
