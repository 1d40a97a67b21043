"""A made-up step for a recording, on which two ways to run it are compared. It overwrites the caches."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.ops import NO_BLOCK, Batch, StateBatch
from xpu_llm.backends.selfcheck.trials import restored

# Relative to a row's length. Both run the same kernels, but a library's sums need not have one order.
_TOLERANCE = 0.02
_PATTERN_ROWS = 7


class Rehearsal:
    def __init__(self, calls: Sequence[Call], rows: int) -> None:
        """A prompt and a decoding sequence, of `rows` tokens together if the buffers hold so many."""
        self._calls = calls
        self._lengths = _lengths(calls, rows)
        self._tokens = sum(self._lengths)
        # The hidden states, which a step changes and which may come from another rank.
        self._input = calls[0].operands["x" if "x" in calls[0].operands else "out"][: self._tokens]

    def fault(self, run: Callable[[], None], run_trusted: Callable[[], None]) -> str | None:
        """`run` goes first, or it could leave out an op and find that op's result in the buffers."""
        with restored(self._input):
            (floats, sampled), (expected_floats, expected_sampled) = map(self._results, (run, run_trusted))
        pairs = zip(floats, expected_floats, strict=True)
        errors = [(found - expected).norm() / expected.norm().clamp(min=1e-12) for found, expected in pairs]
        if not (error := float(torch.stack(errors).max())) <= _TOLERANCE:
            return f"its result is off by {error:.2%}"
        # After any rounding, another token may be right too.
        return "its tokens or their scores differ" if error == 0 and sampled != expected_sampled else None

    def _results(self, run: Callable[[], None]) -> tuple[list[Tensor], list[float]]:
        """The first and last row that each buffer ends with, and the sampled tokens with their scores."""
        self._write()
        run()
        floats: dict[tuple[object, ...], Tensor] = {}
        sampled: list[float] = []
        for call in self._calls:
            count, out = int(call.count), call.operands.get("out")
            if call.op == "log_probabilities":
                sampled += call.operands["logprobs"].chosen[:count].nan_to_num().tolist()
            elif out is not None and not out.is_floating_point():
                sampled += out[:count].tolist()
            elif out is not None and (key := (out.data_ptr(), out.shape)) not in floats:
                floats[key] = torch.stack([out[row].cpu() for row in (0, count - 1)])
        return [values.float().nan_to_num(0, 0, 0) for values in floats.values()], sampled

    def _write(self) -> None:
        random = torch.Generator().manual_seed(self._tokens)
        # Calls may share their indices.
        fewest_rows = min((len(c.operands["x"]) for c in self._calls if c.op == "gather_rows"), default=1)
        for call in self._calls:
            operands, count = call.operands, min(self._tokens, call.capacity)
            call.count[0] = count
            if call.op == "embed":
                first = operands["first"]
                operands["token_ids"].random_(first, first + operands["table"].rows, generator=random)
            elif call.op == "gather_rows":
                operands["indices"][:count] = (self._tokens - 1 - torch.arange(count)) % fewest_rows
            elif call.op == "pool_rows":
                operands["starts"][:count], operands["ends"][:count] = torch.arange(count), self._tokens
            elif call.op == "add_low_rank":
                operands["adapters"][:count] = torch.arange(1, count + 1) % (len(operands["ranks"]) + 1) - 1
            elif call.op == "sample":
                operands["rows"].uniform.uniform_(generator=random)
                operands["rows"].given_token.fill_(-1)
            elif call.op in ("attention", "rope_store"):
                self._write_batch(operands["batch"])
            elif "batch" in operands:
                self._write_states(operands["batch"])
        pattern = torch.randn(_PATTERN_ROWS, self._input.shape[1], generator=random).to(self._input.dtype)
        for rows in self._input.split(_PATTERN_ROWS):
            rows.copy_(pattern[: len(rows)])

    def _write_batch(self, batch: Batch) -> None:
        """The prompt has the blocks from the first on, and the other sequence the next one."""
        size = next((call.operands["block_size"] for call in self._calls if call.op == "attention"), None)
        self._write_sequences(batch)
        token, block = 0, 0
        for sequence, length in enumerate(self._lengths):
            positions = torch.arange(length)
            batch.positions[token : token + length] = positions
            if batch.spans is not None:  # the whole sequence
                batch.spans[token : token + length] = torch.tensor([0, length - 1])
            if size is None:  # it only stores
                batch.slots[token : token + length], token = token + positions, token + length
                continue
            batch.slots[token : token + length] = block * size + positions
            blocks = block + positions[::size] // size
            batch.block_tables[sequence, : len(blocks)] = blocks
            token, block = token + length, block + len(blocks)

    def _write_states(self, batch: StateBatch) -> None:
        self._write_sequences(batch)
        batch.sources.fill_(NO_BLOCK)
        batch.snapshots.fill_(NO_BLOCK)
        batch.targets[: len(self._lengths)] = torch.arange(len(self._lengths))

    def _write_sequences(self, batch: Batch | StateBatch) -> None:
        batch.sequence_count[0] = len(self._lengths)
        batch.query_starts[: len(self._lengths) + 1] = torch.tensor([0, *accumulate(self._lengths)])


def _lengths(calls: Sequence[Call], rows: int) -> list[int]:
    """No two tokens share a slot, since either might then be stored last."""
    longest, has_second = min(rows, calls[0].capacity), rows > 1
    for operands in (call.operands for call in calls):
        if "batch" in operands:
            has_second &= len(operands["batch"].query_starts) > 2
        if "cos_sin" in operands:
            longest = min(longest, len(operands["cos_sin"]))
        if "states" in operands:
            has_second &= len(operands["states"]) > 1
        if size := operands.get("block_size"):
            blocks = operands["cache"].shape[2] // size
            has_second &= blocks > 1
            longest = min(longest, size * max(1, blocks - 1), size * operands["batch"].block_tables.shape[1])
    return [longest - 1, 1] if has_second and longest > 1 else [longest]
