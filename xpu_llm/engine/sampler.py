"""Turns rows of the latest step into tokens and scores, a slice of logits at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy
from torch import Tensor

from xpu_llm.backends.interface import Ops, SamplingRows, Scores
from xpu_llm.engine.messages import Token
from xpu_llm.models.decoder import Decoder
from xpu_llm.spec.run import Sampling

_SETTINGS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Pick:
    """One position's logits: they choose a token, or score the one that is given."""

    step_row: int
    alternatives: int | None
    given_token: int | None = None
    sampling: Sampling = Sampling()  # noqa: RUF009 (frozen)
    history: Sequence[int] = ()  # all of the request's tokens, if it has a penalty
    prompt_length: int = 0
    position: int = 0  # of the token that it chooses
    bias: Mapping[int, float] = field(default_factory=dict)
    mask: bytes = b""  # if any, a row of `SamplingRows.mask`
    barred: frozenset[int] = frozenset()  # instead of a mask: the few tokens that it would leave out


def uniform(seed: int, position: int) -> float:
    """Randomness without state, so that neither the batch nor a preemption can change a draw."""
    digest = blake2b(f"{seed} {position}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / (1 << 24)  # exact in float32, and so always below 1


def fill(buffer: Tensor, values: Sequence[float]) -> None:
    """Writes the front of a buffer."""
    buffer.numpy()[: len(values)] = values


def _allow_all_but(mask: Tensor, barred: frozenset[int]) -> None:
    words, tokens = mask.numpy().view(numpy.uint32), numpy.fromiter(barred, numpy.uint32)
    words.fill(0xFFFF_FFFF)
    numpy.bitwise_xor.at(words, tokens // 32, numpy.uint32(1) << tokens % 32)


class Sampler:
    def __init__(self, decoder: Decoder, ops: Ops) -> None:
        tensors = decoder.tensors
        self.logits = tensors["head.logits"]
        self._count, self._step_rows, self._tokens = (
            tensors[f"head.{name}"] for name in ("count", "rows", "tokens")
        )
        self._rows = SamplingRows.bind(tensors, "sampling")
        self._scores = Scores.bind(tensors, "scores")
        self._decoder = decoder
        self._ops = ops
        self._samples = decoder.portion.place == 0  # the others only compute their share of the logits

    def run_ops(self) -> None:
        self._decoder.run_head(self._count, self._step_rows, self.logits)
        if not self._samples:
            return
        self._ops.sample(self._count, self.logits, self._rows, self._decoder.tensors["scratch"], self._tokens)
        self._ops.log_probabilities(self._count, self.logits, self._tokens, self._scores)

    def slices(self, picks: Sequence[Pick]) -> Iterator[Sequence[Pick]]:
        """Each goes through `write`, `run_ops` and `read`."""
        rows = len(self.logits)
        return (picks[first : first + rows] for first in range(0, len(picks), rows))

    def write(self, picks: Sequence[Pick]) -> None:
        rows, vocab_size = self._rows, self.logits.shape[1]
        fill(self._count, [len(picks)])
        fill(self._step_rows, [pick.step_row for pick in picks])
        for name in _SETTINGS:
            fill(getattr(rows, name), [getattr(pick.sampling, name) for pick in picks])
        fill(rows.top_k, [min(pick.sampling.top_k, vocab_size) for pick in picks])
        fill(rows.uniform, [uniform(pick.sampling.seed, pick.position) for pick in picks])
        fill(rows.given_token, [-1 if pick.given_token is None else pick.given_token for pick in picks])
        fill(rows.prompt_length, [pick.prompt_length for pick in picks])
        fill(rows.history_length, [len(pick.history) for pick in picks])
        fill(rows.bias_count, [len(pick.bias) for pick in picks])
        fill(rows.has_mask, [bool(pick.mask) or 0 < len(pick.barred) < vocab_size for pick in picks])
        for row, pick in enumerate(picks):
            if pick.history:
                fill(rows.history[row], pick.history)
            if pick.bias:
                fill(rows.bias_tokens[row], list(pick.bias))
                fill(rows.bias_values[row], list(pick.bias.values()))
            if pick.mask:
                rows.mask.numpy()[row] = numpy.frombuffer(pick.mask, "<i4")
            elif pick.barred:
                _allow_all_but(rows.mask[row], pick.barred)
        wanted = [-1 if pick.alternatives is None else min(pick.alternatives, vocab_size) for pick in picks]
        fill(self._scores.alternatives, wanted)

    def read(self, picks: Sequence[Pick]) -> Iterator[Token]:
        scores = self._scores
        for row, (pick, token) in enumerate(
            zip(picks if self._samples else (), self._tokens.tolist(), strict=False)
        ):
            if pick.alternatives is None:
                yield Token(token)
            else:
                top = slice(int(scores.alternatives[row]))
                pairs = zip(
                    scores.top_tokens[row, top].tolist(), scores.top_values[row, top].tolist(), strict=True
                )
                yield Token(token, float(scores.chosen[row]), list(pairs))
