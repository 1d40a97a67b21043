"""Tries an op on a model's real buffers, and compares some of its rows with the reference on the host.

A trial overwrites activations and the cache, so it must come before any request. It allocates nothing
on the device.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_int64
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import NO_BLOCK, Matrix, SamplingRows, StateBatch
from xpu_llm.backends.reference.backend import ReferenceBackend
from xpu_llm.backends.selfcheck.attention_trial import CachedText, longest_context
from xpu_llm.backends.torch_ops import slices
from xpu_llm.base.sampling import SAMPLING_FIELDS, Sampling

Run = Callable[[Call], None]  # returns when the op has ended
_Unpack = Callable[[Matrix, slice], Tensor]
_TINY = 1e-12


class Pair(NamedTuple):
    observed: Tensor  # a row per probe
    expected: Tensor
    least_length: float = _TINY  # an error is relative to the row's length, or to this if that is more


Pairs = list[Pair]


@dataclass(frozen=True)
class Size:
    """A range of row counts for which one candidate is chosen, and the count at which it is tried."""

    least: int
    tried: int


SIZES = (Size(1, 1), Size(2, 2), Size(3, 16), Size(33, 128), Size(257, 2048))
PROMPTS = SIZES[-1]  # the others occur in decoding too

# Relative to a row's length. 8-bit activations make about 0.7%.
_TOLERANCE = 0.02
_OTHER_TOLERANCES = {
    **dict.fromkeys(("gather_rows", "gather_columns", "sample"), 0.0),
    "log_probabilities": 1e-4,
    "experts": 0.05,  # three products make about 1.2%, and up to 3.2% with SmolLM2's MLPs as the experts
}
# Where 1 would hide the op: logits would be far below the cap, and experts would add little to the sum.
_DEVIATIONS = {("soft_cap", "logits"): 30, ("experts", "out"): 1e-3}
_PATTERN_ELEMENTS = 1 << 20
_PATTERN_ROWS = 61
_STRIP_ROWS = 48
_CONTEXT = 256
_TIMING_SECONDS = 0.03
_TRIED = Sampling(**{name: field.tried for name, field in SAMPLING_FIELDS.items()})  # type: ignore[arg-type]
_SAMPLINGS = (_TRIED, Sampling(presence_penalty=2), Sampling(temperature=1, frequency_penalty=2))
_REFERENCE = ReferenceBackend(1, c_int64())


class _Borrowing(ReferenceBackend):
    """Reads weights where a backend keeps them, a strip at a time."""

    def __init__(self, unpack: _Unpack, progress: c_int64) -> None:
        super().__init__(1, progress)
        self._unpack = unpack

    def unpack(self, matrix: Matrix, rows: slice = slice(None)) -> Tensor:
        return self._unpack(matrix, rows)


def _vectors(operands: Mapping[str, Any]) -> dict[str, Tensor]:
    """An op's small weights, on the host."""
    names = "weight", "indices", "decay", "bias", "offsets", "scales", "gate_up_bias", "down_bias", "bounds"
    held = {name: operands.get(name) for name in names}
    return {name: value.to("cpu", copy=True) for name, value in held.items() if isinstance(value, Tensor)}


@contextmanager
def restored(tensor: Tensor) -> Iterator[None]:
    """For rows that may be weights."""
    before = tensor.to("cpu", copy=True)
    try:
        yield
    finally:
        tensor.copy_(before)


def size_of(rows: int) -> Size:
    return next(size for size in reversed(SIZES) if rows >= size.least)


def sizes_within(capacity: int) -> Iterator[tuple[Size, range]]:
    """Each with its row counts."""
    for size, stop in zip(SIZES, [*(size.least for size in SIZES[1:]), capacity + 1], strict=True):
        if size.least <= capacity:
            yield size, range(size.least, min(stop, capacity + 1))


def distinct_trials(backend: Backend, calls: Sequence[Call]) -> Iterator["Trial"]:
    """One for each kind of call at each size that it can have. Stores come before the attention on them."""
    seen = set()
    for call in calls:
        for size, _ in sizes_within(call.capacity):
            if (call.label, size) not in seen:
                seen.add((call.label, size))
                yield Trial(backend.unpack, backend.progress, call, size, _on_cache(call, calls))


def _on_cache(call: Call, calls: Sequence[Call]) -> dict[str, Call]:
    """The store and the attention to try a call with. A layer that shares a cache must store for once."""
    cache = call.operands.get("cache")
    if cache is None or (call.op == "rope_store" and not call.operands["spec"].stores):
        return {}
    found = {c.op: c for c in reversed(calls) if c.operands.get("cache") is cache} | {call.op: call}
    if not (store := found["rope_store"].operands)["spec"].stores:  # its owner is in another recording
        found["rope_store"] = Call("rope_store", store | {"spec": replace(store["spec"], shared_layer=None)})
    return found


def seconds_per_run(run: Callable[[int], None]) -> float:
    """`run(n)` does the work n times and waits for its end, so that waiting weighs little."""
    repeats = 1
    while True:
        start = time.perf_counter()
        run(repeats)
        if (seconds := time.perf_counter() - start) > _TIMING_SECONDS / 4:
            return seconds / repeats
        repeats *= 4


class Trial:
    def __init__(
        self, unpack: _Unpack, progress: c_int64, call: Call, size: Size, on_cache: Mapping[str, Call]
    ) -> None:
        self.call, self.size = call, size
        self.rows = min(size.tried, call.capacity)
        self._borrowing = _Borrowing(unpack, progress)
        self._on_cache = on_cache
        self._probes = sorted({0, self.rows // 2, self.rows - 1})
        self._random = torch.Generator()

    def fault(self, run: Run, run_trusted: Run) -> str | None:
        """What is wrong with the way that `run` computes the call. It leaves inputs on which to time it.

        Storing and attending can only be observed together, so `run_trusted` does the other of the two.
        """
        self._random.manual_seed(0)
        self.call.count[0] = self.rows
        for observed, expected, least_length in self._pairs(run, run_trusted):
            observed, expected = (rows.float().reshape(len(rows), -1) for rows in (observed, expected))
            errors = (observed - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=least_length)
            if not (error := float(errors.nan_to_num(math.inf).max())) <= self._tolerance:
                return f"its result is off by {error:.2%}"
        return None

    def _pairs(self, run: Run, run_trusted: Run) -> Pairs:
        if self._on_cache:
            return self._attention(run, run_trusted)
        return getattr(self, f"_{self.call.op}", self._rowwise)(run, self.call.operands)

    @property
    def _tolerance(self) -> float:
        return _OTHER_TOLERANCES.get(self.call.op, _TOLERANCE)

    def _rowwise(self, run: Run, operands: dict[str, Any]) -> Pairs:
        names = [name for name in ("out", "x", "gate", "up", "logits", "scores") if name in operands]
        for name in names:  # the result is in the first
            self._fill(operands[name], _DEVIATIONS.get((self.call.op, name), 1))
        if "scores" in operands:  # so that the host expands few experts
            operands["scores"][0, operands["spec"].first_held] = 4  # and at least one
            for probe in self._probes[1:]:
                operands["scores"][probe] = operands["scores"][0]
        small = _vectors(operands) | {name: self._probed(operands[name]) for name in names}
        Call(self.call.op, operands | small | {"count": self._probe_count}).run(self._borrowing)
        run(self.call)
        # An expert that is not chosen has the weight -inf.
        observed, expected = (
            rows.masked_fill(rows == -math.inf, -1)
            for rows in (self._probed(operands[names[0]]), small[names[0]])
        )
        return [Pair(observed, expected)]

    def _rope_store(self, run: Run, operands: dict[str, Any]) -> Pairs:
        """One that stores nothing."""
        batch, qkv, positions = operands["batch"], operands["qkv"], min(_CONTEXT, len(operands["cos_sin"]))
        self._fill(qkv)
        batch.positions[: self.rows] = torch.arange(1, self.rows + 1) % positions
        small = {"qkv": self._probed(qkv), "cos_sin": _on_host(operands["cos_sin"][:positions])}
        own = replace(batch, token_count=self._probe_count, positions=batch.positions[self._probes])
        Call("rope_store", operands | small | {"batch": own}).run(_REFERENCE)
        run(self.call)
        return [Pair(self._probed(qkv), small["qkv"])]

    def _gather_rows(self, run: Run, operands: dict[str, Any]) -> Pairs:
        """`x` may be a table of weights, so it gets its rows back."""
        out, x = operands["out"], operands["x"][:_PATTERN_ROWS]
        indices = torch.arange(self.rows).flip(0) % len(x)
        indices[self._probes[1:-1]] = -1
        operands["indices"][: self.rows] = indices
        self._fill(out)
        with restored(x):
            self._fill(x, rows=len(x))
            expected = self._probed(out).to(out.dtype)
            own = indices[self._probes].int(), _on_host(x), expected
            _REFERENCE.gather_rows(self._probe_count, *own, operands["accumulate"])
            run(self.call)
        return [Pair(self._probed(out), expected)]

    def _pool_rows(self, run: Run, operands: dict[str, Any]) -> Pairs:
        out, x = operands["out"], operands["x"][:_PATTERN_ROWS]
        starts = torch.arange(self.rows) % len(x)
        ends = (starts + len(x) // 2 + 1).clamp(max=len(x))
        operands["starts"][: self.rows], operands["ends"][: self.rows] = starts, ends
        self._fill(out)
        self._fill(x, rows=len(x))
        expected = self._probed(out)
        own = starts[self._probes], ends[self._probes], _on_host(x), expected
        _REFERENCE.pool_rows(self._probe_count, *own)
        run(self.call)
        return [Pair(self._probed(out), expected)]

    def _add_low_rank(self, run: Run, operands: dict[str, Any]) -> Pairs:
        """Tokens take turns with the adapters that touch the matrix, and with none."""
        x, down, up, out = (operands[name] for name in ("x", "down", "up", "out"))
        ranks = operands["ranks"].to("cpu", copy=True)
        choices = torch.cat([ranks.nonzero().flatten(), torch.tensor([-1])])
        operands["adapters"][: self.rows] = adapters = choices[torch.arange(self.rows) % len(choices)]
        self._fill(x)
        self._fill(out, 1e-3)  # or it would hide the sum
        expected = self._probed(out)
        for adapter, inputs, total in zip(
            adapters[self._probes].tolist(), self._probed(x), expected, strict=True
        ):
            rank = 0 if adapter < 0 else int(ranks[adapter])
            for part in slices(rank, max(x.shape[1], out.shape[1]), _PATTERN_ELEMENTS):
                total += _on_host(down[adapter, part]) @ inputs @ _on_host(up[adapter, part])
        run(self.call)
        return [Pair(self._probed(out), expected)]

    def _embed(self, run: Run, operands: dict[str, Any]) -> Pairs:
        table, token_ids = operands["table"], operands["token_ids"]
        self._fill(operands["out"])
        rows = torch.randint(table.rows, (self.rows,), generator=self._random)
        rows[self._probes[1:-1]] = table.rows  # a token of another slab
        token_ids[: self.rows] = operands["first"] + rows
        expected = self._probed(operands["out"])
        for out, row in zip(expected, rows[self._probes].tolist(), strict=True):
            if row < table.rows:
                strip = self._strip(table, slice(row, row + 1))
                _REFERENCE.embed(_ints([1]), _ints([0]), strip, out[None], operands["scale"])
        run(self.call)
        return [Pair(self._probed(operands["out"]), expected)]

    def _linear(self, run: Run, operands: dict[str, Any]) -> Pairs:
        weight, bias = operands["weight"], operands["bias"]
        self._fill(operands["x"])
        self._fill(operands["out"], 0.1)
        x, expected = self._probed(operands["x"]), self._probed(operands["out"])
        run(self.call)
        observed, pairs = self._probed(operands["out"]), []
        for first in {0, weight.rows // 2, max(0, weight.rows - _STRIP_ROWS)}:
            rows = slice(first, first + _STRIP_ROWS)
            small: dict[str, Any] = {
                "x": x,
                "weight": self._strip(weight, rows),
                "out": expected[:, rows].clone(),
            }
            small |= {"count": self._probe_count, "bias": None if bias is None else _on_host(bias[rows])}
            Call("linear", operands | small).run(_REFERENCE)
            pairs.append(Pair(observed[:, rows], small["out"], _noise_gain(small["weight"])))
        return pairs

    def _sample(self, run: Run, operands: dict[str, Any]) -> Pairs:
        rows, logits = operands["rows"], operands["logits"]
        self._fill(logits, 6)  # so peaked that rounding does not move a draw
        for row, name in product(range(self.rows), SAMPLING_FIELDS):
            getattr(rows, name)[row] = getattr(_SAMPLINGS[row % len(_SAMPLINGS)], name)
        rows.uniform.uniform_(generator=self._random)
        rows.history[: self.rows, :3] = self._probed(logits)[0].argmax()
        rows.history_length.fill_(min(3, rows.history.shape[1]))
        rows.prompt_length.fill_(1)
        rows.given_token.fill_(-1)
        self._adjust(rows, logits)
        small = replace(rows, **{name: values[self._probes] for name, values in vars(rows).items()})
        expected = _ints(self._probes)
        _REFERENCE.sample(self._probe_count, self._probed(logits), small, operands["scratch"], expected)
        run(self.call)
        return [Pair(operands["out"][self._probes] + 1, expected + 1)]

    def _adjust(self, rows: SamplingRows, logits: Tensor) -> None:
        """In two probes a bias lifts two tokens above all others, and the mask takes the better one."""
        rows.bias_count.zero_()
        rows.has_mask.zero_()
        for row in self._probes[:2]:
            tokens = torch.randperm(logits.shape[1], generator=self._random)[:3]
            rows.bias_count[row] = len(tokens)
            rows.bias_tokens[row, : len(tokens)] = tokens
            rows.bias_values[row, : len(tokens)] = torch.tensor([100.0, 70, -100])[: len(tokens)]
            rows.has_mask[row] = 1
            rows.mask[row] = -1
            word, bit = divmod(int(tokens[0]), 32)
            rows.mask[row, word] = ~(_ints([1]) << bit)[0]

    def _log_probabilities(self, run: Run, operands: dict[str, Any]) -> Pairs:
        """Scores the tokens that the trial of `sample` has left, on logits of its own."""
        logprobs, logits = operands["logprobs"], operands["logits"]
        self._fill(logits, 2 + len(self._probes) + math.log(self.rows))
        logprobs.top_logprobs.fill_(wanted := min(3, logits.shape[1]))
        run(self.call)
        small = replace(logprobs, **{name: values[self._probes] for name, values in vars(logprobs).items()})
        tokens = operands["tokens"][self._probes]
        _REFERENCE.log_probabilities(self._probe_count, self._probed(logits), tokens, small)

        def values(of: Any, rows: Any) -> Tensor:
            return torch.cat([of.chosen[rows, None], of.top_values[rows, :wanted]], dim=1) - 1

        top_tokens = Pair(logprobs.top_tokens[self._probes, :wanted], small.top_tokens[:, :wanted])
        return [Pair(values(logprobs, self._probes), values(small, slice(None))), top_tokens]

    def _attention(self, run: Run, run_trusted: Run) -> Pairs:
        """At a short context and at a long one, which is left for the timing."""
        attend, pairs = self._on_cache["attention"], []
        batch, qkv, out = (attend.operands[name] for name in ("batch", "qkv", "out"))
        longest = longest_context(**self._on_cache)
        short = min(_CONTEXT, len(qkv), longest)
        for context in sorted({short, longest if self.call is attend else short}):
            self._fill(out)
            rows, expected = CachedText(**self._on_cache, context=context).compare(
                self._lengths(short, len(batch.block_tables)),
                torch.randn(short, qkv.shape[1], generator=self._random),
                lambda call: (run if call is self.call else run_trusted)(call),
                run_trusted,
            )
            pairs.append(Pair(_rows(out, rows), expected))
        return pairs

    def _convolve(self, run: Run, operands: dict[str, Any]) -> Pairs:
        return self._recurrent(run, operands, ("x",), "tails")

    def _delta_rule(self, run: Run, operands: dict[str, Any]) -> Pairs:
        return self._recurrent(run, operands, ("qkv", "rates"), "states")

    def _selective_scan(self, run: Run, operands: dict[str, Any]) -> Pairs:
        return self._recurrent(run, operands, ("x", "steps"), "states")

    def _recurrent(self, run: Run, operands: dict[str, Any], inputs: Sequence[str], states: str) -> Pairs:
        """Each sequence reads its tokens twice, the first one going on from a snapshot if there is room."""
        batch, out, blocks = operands["batch"], operands["out"], len(operands[states])
        lengths = self._lengths(min(_CONTEXT, self.rows), len(batch.sources))
        ends, own = list(accumulate(lengths)), list(range(len(lengths)))
        for name in inputs:
            self._fill(operands[name])
        spare = blocks - 1 if blocks > len(lengths) else NO_BLOCK
        for sources, snapshot in (([NO_BLOCK] * len(own), spare), ([max(spare, 0), *own[1:]], NO_BLOCK)):
            self._fill(out)
            _write_states(batch, ends, sources)
            batch.snapshots[ends[0] - 1] = snapshot
            run(self.call)

        pairs = []
        for tokens in (slice(ends[0]), slice(ends[-1] - lengths[-1], ends[-1])):
            small = {name: _on_host(operands[name][tokens]) for name in (*inputs, "out")}
            small |= _vectors(operands)
            alone = StateBatch(**{name: tensor.clone() for name, tensor in vars(batch).items()})
            reference = Call(
                self.call.op,
                operands | small | {"batch": alone, states: torch.zeros(1, *operands[states].shape[1:])},
            )
            for source in (NO_BLOCK, 0):
                _write_states(alone, [len(small["out"])], [source])
                reference.run(self._borrowing)
            pairs.append(Pair(_on_host(out[tokens]), small["out"]))
        return pairs

    def _lengths(self, context: int, most_sequences: int) -> list[int]:
        """Prompts and a decoding sequence, or one short prompt and decoding sequences."""
        if self.size is PROMPTS:
            return ([context] * max(1, (self.rows - 1) // context) + [1])[:most_sequences]
        first = min(context, self.rows, max(2, self.rows // 2, self.rows + 1 - most_sequences))
        return ([first] + [1] * (self.rows - first))[:most_sequences]

    @property
    def _probe_count(self) -> Tensor:
        return _ints([len(self._probes)])

    def _probed(self, tensor: Tensor) -> Tensor:
        return _rows(tensor, self._probes)

    def _fill(self, tensor: Tensor, deviation: float = 1, rows: int | None = None) -> None:
        height = min(rows or self.rows, _PATTERN_ELEMENTS // tensor.shape[1] | 3, _PATTERN_ROWS)
        pattern = (deviation * torch.randn(height, tensor.shape[1], generator=self._random)).to(tensor.dtype)
        for piece in tensor[: rows or self.rows].split(height):
            piece.copy_(pattern[: len(piece)])

    def _strip(self, matrix: Matrix, rows: slice) -> Matrix:
        encoded = self._borrowing.unpack(matrix, rows)
        scales = None if matrix.column_scales is None else _on_host(matrix.column_scales)
        return replace(matrix, storage=encoded.flatten(), rows=len(encoded), column_scales=scales)


def _noise_gain(strip: Matrix) -> float:
    """How long a result these rows can make of noise, such as that from rounding their inputs.

    If they are alike, as those of unused tokens are, or if one dominates, their true result is often short
    by chance. For 48 unlike rows this is about its usual length, and for equal ones three times that.
    """
    # Inputs are rounded after they are scaled.
    values = _REFERENCE.expand(replace(strip, column_scales=None), slice(None)).float()
    scale = 1 if strip.column_scales is None else float(strip.column_scales.square().mean().sqrt())
    return max(3 * scale * float((values @ values.T).norm().sqrt()), _TINY)


def _write_states(batch: StateBatch, ends: Sequence[int], sources: Sequence[int]) -> None:
    batch.token_count[0], batch.sequence_count[0] = ends[-1], len(ends)
    batch.query_starts[: len(ends) + 1] = _ints([0, *ends])
    batch.sources[: len(ends)], batch.targets[: len(ends)] = _ints(sources), _ints(range(len(ends)))
    batch.snapshots.fill_(NO_BLOCK)


def _ints(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True).float()


def _rows(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return torch.stack([_on_host(tensor[row]) for row in rows])
