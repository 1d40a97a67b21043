"""What the planner must know about a backend, without importing it.

The entry point group `xpu_llm.backends` names one `BackendTraits` object per backend.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType

from xpu_llm.spec.errors import InputError
from xpu_llm.spec.formats import SYM_INT4, Precision, WeightFormat
from xpu_llm.spec.model import Attention, Experts
from xpu_llm.spec.run import Limits
from xpu_llm.spec.sizes import GIB, MIB, ceil_div, round_up

DRIVER_RESERVE = "driver and kernels"  # the part of a card that is taken outside torch's allocator
GRAPHS_RESERVE = "graphs"


class BackendTraits(ABC):
    implementation: str  # "module:class" of the Backend
    on_gpu = False
    environment: Mapping[str, str] = MappingProxyType({})  # of the engine's process
    # Buffers are carved from one allocation, but for those of `own_allocation_bytes` or more.
    alignment_bytes = 64
    page_bytes = 4096
    own_allocation_bytes: int | None = None
    most_shared_bytes: int | None = None  # beyond it, another shared allocation begins

    def activation_dtype(self, precision: Precision) -> str:
        return "float32"

    def matrix_bytes(self, format: WeightFormat, rows: int, columns: int) -> int:
        return format.matrix_bytes(rows, columns)

    def device_reserves(self, limits: Limits) -> dict[str, int]:
        """What the device's runtime takes outside any buffer, by name."""
        return {}

    def cache_slots(self, tokens: int) -> int:
        return tokens

    def zero_point_bytes(self, format: WeightFormat, rows: int, columns: int) -> int:
        """For a kernel that wants zero points with a format that has none. All matrices share them."""
        return 0

    # Scratch is handed to an op by its caller. Ops run one at a time, so they share one buffer.

    def linear_scratch_bytes(self, format: WeightFormat, tokens: int, columns: int) -> int:
        return 0

    def attention_scratch_bytes(self, attention: Attention, limits: Limits) -> int:
        return 0

    def experts_scratch_bytes(self, experts: Experts, hidden: int, tokens: int, element_bytes: int) -> int:
        return 0

    def sample_scratch_bytes(self, vocab_size: int, limits: Limits) -> int:
        return 0

    @abstractmethod
    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        """A bound on what the ops allocate themselves while one layer runs."""


class CpuTraits(BackendTraits):
    """The sizes of csrc/layout.h. Each op checks its scratch against the library's own figure."""

    implementation = "xpu_llm.backends.cpu.backend:CpuBackend"
    panel_rows = 32

    def matrix_bytes(self, format: WeightFormat, rows: int, columns: int) -> int:
        return format.matrix_bytes(round_up(rows, self.panel_rows), columns)

    def cache_slots(self, tokens: int) -> int:
        return round_up(tokens, 16)

    def linear_scratch_bytes(self, format: WeightFormat, tokens: int, columns: int) -> int:
        # Per 32 activations: their codes, a scale and an offset.
        return tokens * ceil_div(columns, 32) * 40 if format.group_size else 0

    def attention_scratch_bytes(self, attention: Attention, limits: Limits) -> int:
        # Per thread 48 queries with their outputs and 128 keys with their values; then a task index.
        per_thread = 2 * (48 + 128) * round_up(attention.head_dim, 16) * 4
        return limits.threads * per_thread + (limits.sequences_per_step + 1) * 4

    def experts_scratch_bytes(self, experts: Experts, hidden: int, tokens: int, element_bytes: int) -> int:
        # Per pair of a token and an expert: its routing, three rows of floats and a rounded row.
        pairs, rounded = tokens * experts.active, ceil_div(max(hidden, experts.width), 32) * 40
        return pairs * (24 + 4 * (hidden + 3 * experts.width) + rounded) + 4 * experts.count + 8 * 64

    def sample_scratch_bytes(self, vocab_size: int, limits: Limits) -> int:
        # Per thread a weight and a count for each token.
        return limits.threads * round_up(vocab_size, 16) * 8

    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        return 0


class ReferenceTraits(BackendTraits):
    implementation = "xpu_llm.backends.reference.backend:ReferenceBackend"
    slice_elements = 1 << 20  # of a weight matrix, expanded at a time

    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        tokens, context = limits.max_num_batched_tokens, limits.max_model_len
        one_head = context * (tokens + head_dim)
        # No op holds more than four float32 copies of its largest operand.
        return 4 * 4 * max(self.slice_elements, tokens * widest_activation, one_head)


class TritonTraits(BackendTraits):
    """The scratch of the kernels in backends/triton."""

    context_parts = 16

    def attention_scratch_bytes(self, attention: Attention, limits: Limits) -> int:
        # Each part of each decoding query's context has an output, a maximum and a sum.
        queries = limits.sequences_per_step * attention.query_heads
        return queries * self.context_parts * (attention.head_dim + 2) * 4

    def experts_scratch_bytes(self, experts: Experts, hidden: int, tokens: int, element_bytes: int) -> int:
        # Per pair of a token and an expert: its routing, its activated row and its result.
        per_pair = 12 + element_bytes * (experts.width + hidden)
        return tokens * experts.active * per_pair + 4 * (experts.count + 1) + 5 * 64

    def sample_scratch_bytes(self, vocab_size: int, limits: Limits) -> int:
        # For each row and token: its penalties, its bias and whether it is masked.
        return limits.logit_rows * vocab_size * 4


class InterpretedTraits(TritonTraits):
    implementation = "xpu_llm.backends.triton.interpreted:InterpretedBackend"
    environment = MappingProxyType({"TRITON_INTERPRET": "1"})

    def device_reserves(self, limits: Limits) -> dict[str, int]:
        return {"Triton": 64 * MIB}

    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        # The interpreter holds a tile's values, addresses and masks as arrays.
        return 128 * MIB


class GpuTraits(TritonTraits):
    """For XPU and CUDA alike. The reserves are allowances, not measurements."""

    implementation = "xpu_llm.backends.gpu.backend:GpuBackend"
    on_gpu = True
    # As torch's caching allocator rounds (c10/core/AllocatorConfig.h). Below 10 MiB it would put
    # buffers into segments of 20 MiB and waste up to half, so those share one allocation.
    alignment_bytes = 512
    page_bytes = 2 * MIB
    own_allocation_bytes: int = 10 * MIB
    most_shared_bytes: int = 2 * GIB  # below every card's cap on one allocation

    def activation_dtype(self, precision: Precision) -> str:
        return precision.dtype

    def device_reserves(self, limits: Limits) -> dict[str, int]:
        # Users report 1.0 to 1.5 GiB outside torch on an Arc Pro B60.
        collectives = GIB // 2 if limits.split.ranks > 1 else 0
        return {DRIVER_RESERVE: 960 * MIB, GRAPHS_RESERVE: 64 * MIB, "collectives": collectives}

    def zero_point_bytes(self, format: WeightFormat, rows: int, columns: int) -> int:
        return rows * ceil_div(columns, format.group_size or 1) if format.name == SYM_INT4.name else 0

    def linear_scratch_bytes(self, format: WeightFormat, tokens: int, columns: int) -> int:
        # 2,048 rows of weights, expanded to 16 bits for a prompt.
        return 2048 * columns * 2 if format.group_size else 0

    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        # Slices of torch_ops.py in the allocator's segments, and one KV head's context in two types.
        return 96 * MIB + limits.max_model_len * (12 * head_dim + 32)


GPU = GpuTraits()
CPU = CpuTraits()
INTERPRETED = InterpretedTraits()
REFERENCE = ReferenceTraits()


def backend_traits(name: str) -> BackendTraits:
    from importlib.metadata import entry_points  # slow, and a plan for a card does not need it

    registered = entry_points(group="xpu_llm.backends")
    if name not in registered.names:
        known = ", ".join(sorted(registered.names)) or "none, since xpu-llm is not installed (pip install .)"
        raise InputError(f"There is no backend named {name!r}. Registered: {known}.")
    traits: BackendTraits = registered[name].load()
    return traits
