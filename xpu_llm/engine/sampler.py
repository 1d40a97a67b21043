"""Turns rows of the latest step into tokens and logprobs, a slice of logits at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from operator import attrgetter, is_
from typing import Any

import msgspec
import numpy
from numpy.typing import NDArray
from torch import Tensor

from xpu_llm.backends.ops import Logprobs, Ops, SamplingRows
from xpu_llm.base.sampling import SAMPLING_FIELDS, Sampling
from xpu_llm.ipc.messages import Token
from xpu_llm.models.decoder import Decoder

_HASHER, _NO_DRAW = blake2b(digest_size=3), bytes(3)


class LogitsAdjustments(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What few logits requests have."""

    history: Sequence[int] = ()  # with a penalty: the request's tokens, at least up to that position
    prompt_length: int = 0
    bias: Mapping[int, float] = {}
    mask: bytes = b""  # if any, a row of `SamplingRows.mask`
    barred: frozenset[int] = frozenset()  # instead of a mask: the few tokens that it would leave out
    repeat_last_n: int | None = None  # of the history


class LogitsRequest(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One position's logits: they choose a token, or score the one that is given."""

    step_row: int
    top_logprobs: int | None
    given_token: int | None = None
    sampling: Sampling = Sampling()
    position: int = 0  # of the token that it chooses
    adjustments: LogitsAdjustments | None = None


def uniforms(logits_requests: Sequence[LogitsRequest]) -> NDArray[Any]:
    """Randomness without state, so that neither the batch nor a preemption can change a draw."""
    digests = []
    for logits_request in logits_requests:
        if logits_request.sampling.temperature:
            (hasher := _HASHER.copy()).update(
                b"%d %d" % (logits_request.sampling.seed, logits_request.position)
            )
            digests.append(hasher.digest())
        else:
            digests.append(_NO_DRAW)
    # 24 bits are exact in float32, and so always below 1.
    draws: numpy.ndarray = numpy.frombuffer(b"\0".join([b"", *digests]), ">u4") / (1 << 24)
    return draws


def fill(buffer: Tensor, values: Sequence[float] | NDArray[Any]) -> None:
    """Writes the front of a buffer."""
    buffer.numpy()[: len(values)] = values


def _allow_all_but(mask: NDArray[Any], barred: frozenset[int]) -> None:
    words, tokens = mask.view(numpy.uint32), numpy.fromiter(barred, numpy.uint32)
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
        self._logprobs = Logprobs.bind(tensors, "logprobs")
        self._decoder = decoder
        self._ops = ops
        self._settings: list[Sampling] = []  # as last written
        self._samples = decoder.shard.place == 0  # the others only compute their share of the logits

    def run_ops(self, head: Callable[[Tensor, Tensor, Tensor], None] | None = None) -> None:
        """`head` takes the place of the decoder's `run_head`."""
        (head or self._decoder.run_head)(self._count, self._step_rows, self.logits)
        if not self._samples:
            return
        self._ops.sample(self._count, self.logits, self._rows, self._decoder.tensors["scratch"], self._tokens)
        self._ops.log_probabilities(self._count, self.logits, self._tokens, self._logprobs)

    def slices(self, logits_requests: Sequence[LogitsRequest]) -> Iterator[Sequence[LogitsRequest]]:
        """Each goes through `write`, `run_ops` and `read`."""
        rows = len(self.logits)
        return (logits_requests[first : first + rows] for first in range(0, len(logits_requests), rows))

    def write(self, logits_requests: Sequence[LogitsRequest]) -> None:
        arrays, count, vocab_size = self._arrays, len(logits_requests), self.logits.shape[1]
        arrays["count"][0] = count
        arrays["step_rows"][:count] = [logits_request.step_row for logits_request in logits_requests]
        self._write_settings([logits_request.sampling for logits_request in logits_requests])
        arrays["uniform"][:count] = uniforms(logits_requests)
        arrays["given_token"][:count] = [
            -1 if logits_request.given_token is None else logits_request.given_token
            for logits_request in logits_requests
        ]
        arrays["top_logprobs"][:count] = [
            -1 if logits_request.top_logprobs is None else min(logits_request.top_logprobs, vocab_size)
            for logits_request in logits_requests
        ]
        for name in ("history_length", "bias_count", "has_mask"):
            arrays[name].fill(0)
        for row, logits_request in enumerate(logits_requests):
            if logits_request.adjustments is not None:
                self._adjust(row, logits_request.position, logits_request.adjustments)

    def read(self, logits_requests: Sequence[LogitsRequest]) -> list[Token]:
        tokens = list(map(Token, self._arrays["tokens"][: len(logits_requests) * self._samples].tolist()))
        if scored := [row for row in range(len(tokens)) if logits_requests[row].top_logprobs is not None]:
            logprobs = self._arrays
            for row in scored:
                top = row, slice(logprobs["top_logprobs"][row])
                pairs = zip(
                    logprobs["top_tokens"][top].tolist(), logprobs["top_values"][top].tolist(), strict=True
                )
                tokens[row] = Token(tokens[row].id, float(logprobs["chosen"][row]), list(pairs))
        return tokens

    def _write_settings(self, settings: list[Sampling]) -> None:
        """They change only when a request comes or goes."""
        if len(settings) == len(self._settings) and all(map(is_, settings, self._settings)):
            return
        self._settings = settings
        for name in SAMPLING_FIELDS:
            fill(getattr(self._rows, name), list(map(attrgetter(name), settings)))

    def _adjust(self, row: int, position: int, adjustments: LogitsAdjustments) -> None:
        rows = self._arrays
        if adjustments.history:
            first = 0 if adjustments.repeat_last_n is None else max(0, position - adjustments.repeat_last_n)
            rows["history"][row, : position - first] = adjustments.history[first:position]
            rows["history_length"][row] = position - first
            rows["prompt_length"][row] = max(0, adjustments.prompt_length - first)
        if count := len(adjustments.bias):
            rows["bias_count"][row] = count
            rows["bias_tokens"][row, :count] = list(adjustments.bias)
            rows["bias_values"][row, :count] = list(adjustments.bias.values())
        if adjustments.mask:
            rows["mask"][row], rows["has_mask"][row] = numpy.frombuffer(adjustments.mask, "<i4"), True
        elif 0 < len(adjustments.barred) < self.logits.shape[1]:
            _allow_all_but(rows["mask"][row], adjustments.barred)
            rows["has_mask"][row] = True

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        """Made once, since a GPU idles while a step is written."""
        own = {"count": self._count, "step_rows": self._step_rows, "tokens": self._tokens}
        return {name: t.numpy() for name, t in (vars(self._rows) | vars(self._logprobs) | own).items()}
