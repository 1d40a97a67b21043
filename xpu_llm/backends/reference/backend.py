"""The ops in plain torch, computed in float32. Weights stay in their canonical bytes."""

from collections.abc import Sequence
from ctypes import c_int64

import torch
from torch import Tensor

from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.backends.interface import NO_TOKEN, Backend, Batch, BlockCopies, Matrix, SamplingRows, Scores
from xpu_llm.backends.plain_cache import copy_plain_blocks
from xpu_llm.backends.reference.sampling import sample_row
from xpu_llm.memory.buffer import Buffer
from xpu_llm.quant.codecs import codec
from xpu_llm.spec.backends import REFERENCE
from xpu_llm.spec.model import Attention


class ReferenceBackend(Backend):
    traits = REFERENCE

    def __init__(self, threads: int, progress: c_int64) -> None:
        self.progress = progress
        self._threads = threads
        self.description = f"reference ops in torch, {threads} threads"

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        return allocate_on_host(buffers, self.traits, self.progress)

    def pack(self, matrix: Matrix, first_row: int, encoded: Tensor) -> None:
        self.unpack(matrix)[first_row : first_row + len(encoded)] = encoded

    def unpack(self, matrix: Matrix, rows: slice = slice(None)) -> Tensor:
        return matrix.storage.view(matrix.rows, -1)[rows]

    def finish_loading(self) -> None:
        torch.set_num_threads(self._threads)

    def embed(self, count: Tensor, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        out[:count] = codec(table.format).dequantize(self.unpack(table)[token_ids[:count]], table.columns)

    def gather_rows(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None:
        out[:count] = x[indices[:count]]

    def norm(self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        out[:count] = torch.nn.functional.rms_norm(x[:count], weight.shape, weight, epsilon)

    def linear(
        self,
        count: Tensor,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        scratch: Tensor,
        out: Tensor,
        accumulate: bool = False,
    ) -> None:
        step = max(1, REFERENCE.slice_elements // max(weight.columns, int(count)))
        for first in range(0, weight.rows, step):
            rows = slice(first, first + step)
            product = x[:count] @ codec(weight.format).dequantize(self.unpack(weight, rows), weight.columns).T
            if bias is not None:
                product += bias[rows]
            out[:count, rows] = out[:count, rows] + product if accumulate else product
            self.progress.value += 1

    def gated_activation(self, count: Tensor, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up[:count].chunk(2, dim=1)
        out[:count] = torch.nn.functional.silu(gate) * up

    def rope_store(self, batch: Batch, spec: Attention, cos_sin: Tensor, qkv: Tensor, cache: Tensor) -> None:
        count = batch.token_count
        heads = qkv[:count].unflatten(1, (-1, spec.head_dim))
        cos, sin = cos_sin[batch.positions[:count], None].chunk(2, dim=-1)
        rotated = heads[:, : spec.query_heads + spec.kv_heads]
        first, second = rotated.chunk(2, dim=-1)
        rotated[:] = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        keys_and_values = heads[:, spec.query_heads :].unflatten(1, (2, spec.kv_heads))
        cache[:, :, batch.slots[:count]] = keys_and_values.permute(1, 2, 0, 3).to(cache.dtype)

    def attention(
        self,
        batch: Batch,
        spec: Attention,
        block_size: int,
        qkv: Tensor,
        cache: Tensor,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        for sequence in range(int(batch.sequence_count)):
            tokens = slice(*batch.query_starts[sequence : sequence + 2].tolist())
            context = torch.arange(int(batch.positions[tokens][-1]) + 1)
            slots = batch.block_tables[sequence, context // block_size] * block_size + context % block_size
            age = batch.positions[tokens, None] - context.int()
            hidden = (age < 0) | (age >= (spec.window or len(context)))
            for head in range(spec.query_heads):
                keys, values = cache[:, head // (spec.query_heads // spec.kv_heads), slots].float()
                columns = slice(head * spec.head_dim, (head + 1) * spec.head_dim)
                scores = (qkv[tokens, columns] @ keys.T).mul_(spec.head_dim**-0.5)
                out[tokens, columns] = scores.masked_fill_(hidden, -torch.inf).softmax(-1) @ values
                self.progress.value += 1

    def copy_blocks(self, copies: BlockCopies, block_size: int, source: Tensor, target: Tensor) -> None:
        copy_plain_blocks(copies, block_size, source, target, self.progress)

    def sample(self, count: Tensor, logits: Tensor, rows: SamplingRows, scratch: Tensor, out: Tensor) -> None:
        for row in range(int(count)):
            out[row] = sample_row(logits[row], rows, row)
            self.progress.value += 1

    def log_probabilities(self, count: Tensor, logits: Tensor, tokens: Tensor, scores: Scores) -> None:
        for row in range(int(count)):
            if (wanted := int(scores.alternatives[row])) < 0 or tokens[row] == NO_TOKEN:
                continue
            values = logits[row].log_softmax(0)
            top = logits[row].sort(descending=True, stable=True).indices[:wanted]
            scores.chosen[row] = values[tokens[row]]
            scores.top_tokens[row, :wanted] = top
            scores.top_values[row, :wanted] = values[top]
