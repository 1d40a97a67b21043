"""Runs a transformers model's layers through the engine's decoder, as one native call on the CPU.

Run module by module, a token spends as long in Python as in the matmuls.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from xpu_llm.backends.cpu.standalone import backend_on_torch_threads, in_float32
from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.backends.ops import Batch
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.rope import Rope
from xpu_llm.layers.weight import layer_buffer_name
from xpu_llm.lowbit.layers import LowBitLinear
from xpu_llm.memory.buffers.activations import step_buffers
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.slabs import Slab
from xpu_llm.quant.formats import SYM_INT8, RequestedPrecision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.modules import IN_LAYERS
from xpu_llm.spec.shards import ModelShard, shape_of
from xpu_llm.spec.weights import layer_weights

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
    parts.append(("", decoder.norm))
    epsilons = {module.variance_epsilon for _, module in parts if hasattr(module, "variance_epsilon")}
    return len(epsilons) == 1 and all(
        is_known(name, module) and is_untouched(module) for name, module in parts
    )


class NativeLayers:
    """With the keys and values of one batch of sequences. Block i of sequence s is i * sequences + s."""

    def __init__(self, decoder: Any, sequences: int, dtype: torch.dtype) -> None:
        self._sequences, self._backend = sequences, backend_on_torch_threads()
        layers = decoder.layers[: decoder.config.num_hidden_layers]
        self._shard = shard = ModelShard(
            _spec_of(decoder.config, layers), RequestedPrecision().resolve("float32")
        )
        # With this context, layers with and without a window share one table.
        self._limits = limits = Limits(torch.get_num_threads(), 1, _STEP_TOKENS, sequences, _BLOCK, 1)
        table = step_buffers(shard.model, shape_of(shard), limits, "float32")
        self._tensors = tensors = {b.name: torch.empty(b.shape, dtype=getattr(torch, b.dtype)) for b in table}
        widest = max(tensors[f"step.{name}"].shape[1] for name in ("hidden", "mixed"))
        attention = layers[0].self_attn
        scratch_bytes = shard.layers[0].mixer.scratch_bytes(widest, "float32", limits, CPU)
        scratch_bytes = max(scratch_bytes, CPU.linear_scratch_bytes(SYM_INT8, _STEP_TOKENS, widest))
        tensors["scratch"] = torch.empty(scratch_bytes, dtype=torch.uint8)
        tensors["step.reordered"] = torch.empty(_STEP_TOKENS, widest, dtype=torch.float32)
        # The model's own module gives the angles, so a row of them belongs to a token of the step.
        tensors["rope.0"] = torch.empty(_STEP_TOKENS, attention.head_dim, dtype=torch.float32)
        tensors["batch.rope_rows"] = torch.arange(_STEP_TOKENS, dtype=torch.int32)
        tensors["final_norm"] = in_float32(decoder.norm.weight.detach())
        self._stacks: dict[str, list[Slab]] = {}
        for index, layer in enumerate(layers):
            self._bind(index, layer)
            empty = torch.zeros(2, decoder.config.num_key_value_heads, 0, attention.head_dim, dtype=dtype)
            tensors[layer_buffer_name(index, "kv_cache")] = empty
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
            self._tensors["step.hidden"][:count] = hidden[step]
            self._tensors["rope.0"][:count] = cos_sin[step]
            self._replay()
            out[step] = self._tensors["step.normed"][:count]
        return out

    def keys_and_values(self, layer: int) -> Tensor:
        """[2, sequences, positions, heads, head size]."""
        keys, values = self._tensors[layer_buffer_name(layer, "kv_cache")]
        heads, _, dim = keys.shape
        keys = keys.view(heads, -1, self._sequences, dim, _BLOCK).transpose(-1, -2)
        both = torch.stack([keys, values.view(heads, -1, self._sequences, _BLOCK, dim)])
        return both.permute(0, 3, 2, 4, 1, 5).flatten(2, 3)

    def _grow(self, blocks: int) -> None:
        blocks += max(8, ceil_div(blocks, 4))
        vars(self).pop("_replay", None)  # it holds the old caches
        for name in [name for name in self._tensors if name.endswith(".kv_cache")]:
            room = blocks * self._sequences * _BLOCK - self._tensors[name].shape[2]
            self._tensors[name] = torch.nn.functional.pad(self._tensors[name], (0, 0, 0, room))
        tables = torch.arange(blocks * self._sequences, dtype=torch.int32).view(blocks, -1).T.contiguous()
        self._tables, self._tensors["full.block_tables"] = tables.numpy(), tables[:_STEP_TOKENS].clone()
        self._batch = Batch.bind(self._tensors, "batch", "full")
        self._replay: Callable[[], None] = self._backend.record(self._ops)

    def _ops(self) -> None:
        decoder = Decoder(self._shard, self._limits, self._backend, self._tensors, stacks=self._stacks)
        for index in self._shard.layers:
            decoder.run_layer(index)
        hidden, weight, normed = (
            self._tensors[name] for name in ("step.hidden", "final_norm", "step.normed")
        )
        self._backend.norm(self._batch.token_count, hidden, weight, decoder.model.norm_epsilon, normed)

    def _bind(self, index: int, layer: nn.Module) -> None:
        for weight in layer_weights(
            self._shard.layers[index], self._shard.model.hidden_size, self._shard.precision
        ):
            name = layer_buffer_name(index, weight.name)
            parts: list[Any] = [layer.get_submodule(IN_LAYERS[part]) for part in weight.parts]
            if weight.format is None:
                self._tensors[name] = in_float32(parts[0].weight.detach())
                continue
            ends = pairwise(accumulate((part.out_features for part in parts), initial=0))
            pairs = zip(parts, ends, strict=True)
            self._stacks[name] = [Slab(range(*rows), p.packed.matrix, p.packed.order) for p, rows in pairs]
            if any(part.bias is not None for part in parts):
                biases = [torch.zeros(p.out_features) if p.bias is None else p.bias.detach() for p in parts]
                self._tensors[f"{name}_bias"] = in_float32(torch.cat(biases))


def _spec_of(config: Any, layers: Any) -> ModelSpec:
    """From the modules, which a program may have changed."""
    heads, dim = (config.num_attention_heads, config.num_key_value_heads), layers[0].self_attn.head_dim
    window = config.sliding_window if config.model_type == "mistral" else None
    kinds = tuple(
        Layer(
            Attention(*heads, dim, Rope(dim, 1), getattr(layer.self_attn, "sliding_window", window)),
            MLP(layer.mlp.up_proj.out_features),
        )
        for layer in layers
    )
    epsilon = layers[0].input_layernorm.variance_epsilon
    return ModelSpec(config.model_type, 0, config.hidden_size, kinds, epsilon, False, 1, "float32")
