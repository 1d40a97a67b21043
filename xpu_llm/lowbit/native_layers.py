"""All layers of a Llama-like transformers model as one native call, on the CPU.

Run module by module, a token spends as long in Python as in the products.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from xpu_llm.backends.cpu.standalone import backend_on_torch_threads, in_float32
from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.backends.interface import Batch
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import ceil_div
from xpu_llm.lowbit.layers import LowBitLinear
from xpu_llm.quant.formats import SYM_INT8
from xpu_llm.spec.model import Attention, Rope

_STEP_TOKENS = 256
_BLOCK = 16  # a tile of the kernels' cache, so that blocks can be copied and read as such
_FAMILIES = ("llama", "qwen2", "mistral")


def is_known_decoder(decoder: nn.Module) -> bool:
    return type(decoder).__module__ in (f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES)


def runs_natively(decoder: Any) -> bool:
    """Whether every part is still transformers' own or ours, with nothing hooked to it."""
    home = type(decoder).__module__

    def is_untouched(module: nn.Module) -> bool:
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        has_foreign_hooks = any(not getattr(h, "__module__", "").startswith("transformers.") for h in hooks)
        return not (module.training or has_foreign_hooks or "forward" in vars(module))

    def is_known(name: str, module: Any) -> bool:
        if name.endswith("_proj"):
            return type(module) is LowBitLinear and module.packed.storage.is_cpu
        return type(module).__name__ in ("SiLU", "SiLUActivation") or type(module).__module__ == home

    parts = [
        pair for layer in decoder.layers for pair in layer.named_modules() if not pair[0].endswith(".packed")
    ]
    return all(
        is_known(name, module) and is_untouched(module) for name, module in [*parts, ("", decoder.norm)]
    )


class NativeLayers:
    """With the keys and values of one batch of sequences. Block i of sequence s is i * sequences + s."""

    def __init__(self, decoder: Any, sequences: int, dtype: torch.dtype) -> None:
        config, first = decoder.config, decoder.layers[0]
        self._decoder, self._sequences = decoder, sequences
        self._backend = backend_on_torch_threads()
        dim = first.self_attn.head_dim
        self._specs = [
            Attention(
                config.num_attention_heads,
                config.num_key_value_heads,
                dim,
                Rope(dim, 0),  # the model's own module gives the angles
                getattr(
                    layer.self_attn,
                    "sliding_window",
                    config.sliding_window if config.model_type == "mistral" else None,
                ),
            )
            for layer in decoder.layers[: config.num_hidden_layers]
        ]
        spec, hidden, inner = (
            self._specs[0],
            config.hidden_size,
            max(layer.mlp.up_proj.out_features for layer in decoder.layers),
        )
        self._hidden, self._normed, self._cos_sin = (_floats(width) for width in (hidden, hidden, dim))
        self._projected, self._mixed = (
            _floats(max(spec.qkv_width, 2 * inner)),
            _floats(max(spec.query_width, inner)),
        )
        self._reordered = _floats(widest := max(hidden, self._mixed.shape[1]))
        limits = Limits(torch.get_num_threads(), 1, _STEP_TOKENS, sequences, _BLOCK, 1)
        product = CPU.linear_scratch_bytes(SYM_INT8, _STEP_TOKENS, widest)
        self._scratch = torch.empty(
            max(product, CPU.attention_scratch_bytes(spec, limits)), dtype=torch.uint8
        )
        self._caches = [torch.zeros(2, spec.kv_heads, 0, dim, dtype=dtype) for _ in self._specs]
        self._grow(1)

    def run(self, hidden: Tensor, cos_sin: Tensor, owners: list[int], positions: list[int]) -> Tensor:
        """The normed last states. Tokens come sequence by sequence, each with its place in its own."""
        if (blocks := max(positions) // _BLOCK + 1) > len(self._tables[0]):
            self._grow(blocks)
        out, batch = torch.empty_like(hidden), self._batch
        for first in range(0, len(hidden), _STEP_TOKENS):
            step = slice(first, first + _STEP_TOKENS)
            who, where, count = owners[step], positions[step], len(owners[step])
            starts = [at for at in range(count) if at == 0 or who[at] != who[at - 1]]
            slots = [
                (p // _BLOCK * self._sequences + s) * _BLOCK + p % _BLOCK
                for s, p in zip(who, where, strict=True)
            ]
            for buffer, values in (
                (batch.token_count, [count]),
                (batch.sequence_count, [len(starts)]),
                (batch.query_starts, [*starts, count]),
                (batch.positions, where),
                (batch.slots, slots),
                (batch.block_tables, self._tables[[who[at] for at in starts]]),
            ):
                buffer.numpy()[: len(values)] = values
            self._hidden[:count], self._cos_sin[:count] = hidden[step], cos_sin[step]
            self._replay()
            out[step] = self._normed[:count]
        return out

    def keys_and_values(self, layer: int) -> Tensor:
        """[2, sequences, positions, heads, head size]."""
        keys, values = self._caches[layer]
        heads, _, dim = keys.shape
        keys = keys.view(heads, -1, self._sequences, dim, _BLOCK).transpose(-1, -2)
        both = torch.stack([keys, values.view(heads, -1, self._sequences, _BLOCK, dim)])
        return both.permute(0, 3, 2, 4, 1, 5).flatten(2, 3)

    def _grow(self, blocks: int) -> None:
        blocks += max(8, ceil_div(blocks, 4))
        vars(self).pop("_replay", None)  # it holds the old caches
        for index, old in enumerate(self._caches):
            room = blocks * self._sequences * _BLOCK - old.shape[2]
            self._caches[index] = torch.nn.functional.pad(old, (0, 0, 0, room))
        tables = torch.arange(blocks * self._sequences, dtype=torch.int32).view(blocks, -1).T.contiguous()
        self._tables = tables.numpy()
        self._batch = Batch(
            token_count=_ints(1),
            positions=_ints(_STEP_TOKENS),
            slots=_ints(_STEP_TOKENS),
            sequence_count=_ints(1),
            query_starts=_ints(_STEP_TOKENS + 1),
            block_tables=tables[:_STEP_TOKENS].clone(),
        )
        self._replay: Callable[[], None] = self._backend.record(self._ops)

    def _ops(self) -> None:
        ops, batch, count = self._backend, self._batch, self._batch.token_count
        # A row of the angles belongs to a token of the step, not to a position.
        by_token = replace(batch, positions=torch.arange(_STEP_TOKENS, dtype=torch.int32))
        for layer, spec, cache in zip(self._decoder.layers, self._specs, self._caches, strict=False):
            attention, network = layer.self_attn, layer.mlp
            self._norm(layer.input_layernorm)
            qkv, mixed = (
                self._project(attention.q_proj, attention.k_proj, attention.v_proj),
                _front(self._mixed, spec.query_width),
            )
            ops.rope_store(by_token, spec, self._cos_sin, qkv, cache)
            ops.attention(batch, spec, _BLOCK, qkv, cache, self._scratch, mixed)
            self._linear(attention.o_proj, mixed, self._hidden, accumulate=True)
            self._norm(layer.post_attention_layernorm)
            mixed = _front(self._mixed, network.up_proj.out_features)
            gate, up = self._project(network.gate_proj, network.up_proj).chunk(2, dim=1)
            ops.gated_activation(count, gate, up, "silu", mixed)
            self._linear(network.down_proj, mixed, self._hidden, accumulate=True)
        self._norm(self._decoder.norm)

    def _norm(self, norm: Any) -> None:
        weight = in_float32(norm.weight.detach())
        self._backend.norm(self._batch.token_count, self._hidden, weight, norm.variance_epsilon, self._normed)

    def _project(self, *layers: LowBitLinear) -> Tensor:
        """Their results side by side."""
        widths = [layer.out_features for layer in layers]
        joined = _front(self._projected, sum(widths))
        for layer, out in zip(layers, joined.split(widths, dim=1), strict=True):
            self._linear(layer, self._normed, out)
        return joined

    def _linear(self, layer: LowBitLinear, x: Tensor, out: Tensor, accumulate: bool = False) -> None:
        bias = None if layer.bias is None else in_float32(layer.bias.detach())
        if (order := layer.packed.order) is not None:
            reordered = _front(self._reordered, len(order))
            self._backend.gather_columns(self._batch.token_count, order, x, reordered)
            x = reordered
        self._backend.linear(
            self._batch.token_count, x, layer.packed.matrix, bias, self._scratch, out, accumulate
        )


def _floats(width: int) -> Tensor:
    return torch.empty(_STEP_TOKENS, width, dtype=torch.float32)


def _ints(length: int) -> Tensor:
    return torch.zeros(length, dtype=torch.int32)


def _front(buffer: Tensor, width: int) -> Tensor:
    return buffer.view(-1)[: _STEP_TOKENS * width].view(_STEP_TOKENS, width)
