"""The inputs and the expected results of a trial on the KV cache."""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from itertools import accumulate

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.ops import Batch
from xpu_llm.backends.reference.backend import ReferenceBackend
from xpu_llm.base.sizes import ceil_div

_LONG_CONTEXT = 4096  # which kernels cut into many parts
_SPAN = 24
_REFERENCE = ReferenceBackend(1, c_int64())


def longest_context(rope_store: Call, attention: Call) -> int:
    batch, size, cache = (attention.operands[name] for name in ("batch", "block_size", "cache"))
    blocks = min(cache.shape[2] // size, batch.block_tables.shape[1])
    return int(min(_LONG_CONTEXT, len(rope_store.operands["cos_sin"]), blocks * size))


class CachedText:
    """One random text. All sequences of a step are pieces of it, in the same blocks."""

    def __init__(self, rope_store: Call, attention: Call, context: int) -> None:
        self._store, self._attend, self._context = rope_store, attention, context
        self._spec, self._size, self._qkv = (
            attention.operands[name] for name in ("spec", "block_size", "qkv")
        )
        self._blocks = torch.arange(ceil_div(context, self._size)).flip(0)

    def write_step(self, pieces: Sequence[range]) -> None:
        for call in (self._store, self._attend):  # their positions may be in different buffers
            self._write(call.operands["batch"], pieces)

    def compare(
        self,
        lengths: Sequence[int],
        tail: Tensor,
        run: Callable[[Call], None],
        run_trusted: Callable[[Call], None],
    ) -> tuple[list[int], Tensor]:
        """Stores and attends sequences at the text's end, whose last tokens are the noise in `tail`.

        Returns some of the step's rows, and what they should be.
        """
        spec, qkv, context, cache = self._spec, self._qkv, self._context, self._attend.operands["cache"]
        # Each token attends to itself noticeably, so that a key that was not stored shows.
        own_keys = tail[:, spec.query_width :][:, : spec.kv_width].view(len(tail), spec.kv_heads, 1, -1)
        queries = tail[:, : spec.query_width].view(len(tail), spec.kv_heads, -1, spec.head_dim)
        queries.add_(own_keys, alpha=4 * spec.head_dim**-0.5)
        tail = tail.to(qkv.dtype)

        held = vars(self._attend.operands["batch"])
        batch = Batch(**{name: t.to("cpu", copy=True) for name, t in held.items() if t is not None})
        host_cache = torch.zeros(
            *cache.shape[:2], len(self._blocks) * self._size, cache.shape[3], dtype=cache.dtype
        )
        cos_sin = self._store.operands["cos_sin"][:context].to("cpu", copy=True)
        if not cos_sin.any():  # a table that each step writes anew; zeros would hide every key
            cos_sin.uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
            self._store.operands["cos_sin"][:context].copy_(cos_sin)
        for end in reversed(range(context, 0, -len(tail))):
            piece = range(max(0, end - len(tail)), end)
            text = tail[: len(piece)].roll(context - end, dims=1)  # a copy, and another for each piece
            self._write(batch, [piece])
            _REFERENCE.rope_store(
                batch,
                self._store.operands["spec"],
                cos_sin,
                rotated := text.to(torch.float32, copy=True),
                host_cache,
            )
            if end == context:
                text[-max(lengths) :] *= -1  # the step must replace these
            qkv[: len(piece)].copy_(text)
            self.write_step([piece])
            run_trusted(self._store)

        self.write_step([range(context - length, context) for length in lengths])
        ends = list(accumulate(lengths))
        for length, end in zip(lengths, ends, strict=True):
            qkv[end - length : end].copy_(tail[-length:])
        run(self._store)
        run(self._attend)

        if (sinks := self._attend.operands["sinks"]) is not None:
            sinks = sinks.to("cpu", copy=True)
        from_end = [-lengths[0], lengths[0] // 2 - lengths[0], -1, -1]
        expected = torch.empty(len(from_end), spec.query_width)
        for row, out in zip(from_end, expected, strict=True):
            self._write(batch, [range(context + row, context + row + 1)])
            _REFERENCE.attention(
                batch, spec, self._size, rotated[row][None], host_cache, torch.empty(0), out[None], sinks
            )
        return [0, lengths[0] // 2, ends[0] - 1, ends[-1] - 1], expected

    def _write(self, batch: Batch, pieces: Sequence[range]) -> None:
        positions, size = torch.tensor([position for piece in pieces for position in piece]), self._size
        batch.token_count[0], batch.sequence_count[0] = len(positions), len(pieces)
        batch.positions[: len(positions)] = positions
        batch.slots[: len(positions)] = self._blocks[positions // size] * size + positions % size
        batch.query_starts[: len(pieces) + 1] = torch.tensor([0, *accumulate(map(len, pieces))])
        batch.block_tables[: len(pieces), : len(self._blocks)] = self._blocks
        if batch.spans is not None:
            # From the text's end, a span takes turns with as many ordinary tokens.
            turns, to_last = (self._context - 1 - positions) // _SPAN, (self._context - 1 - positions) % _SPAN
            spans = torch.stack([(positions + to_last + 1 - _SPAN).clamp(min=0), positions + to_last], dim=1)
            batch.spans[: len(positions)] = torch.where(turns[:, None] % 2 == 0, spans, positions[:, None])
