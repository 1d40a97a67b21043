"""What the planner must know about a backend, without importing it.

The entry point group `xpu_llm.backends` names one `BackendTraits` object per backend.
"""

from collections.abc import Container, Mapping
from types import MappingProxyType

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import MIB
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.kind import LayerKind
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import Precision, WeightFormat
from xpu_llm.spec.devices import Runtime

# Those that every backend here has a kernel for.
BASIC_OPS = frozenset(
    (
        *("embed", "gather_rows", "gather_columns", "norm", "linear", "gated_activation", "soft_cap"),
        *("experts", "rope_store", "attention", "convolve", "delta_rule", "sample", "log_probabilities"),
        *("add", "scale", "route", "multiply_heads", "selective_scan"),
        *("layer_norm", "activate", "pool_rows", "clamp", "add_low_rank"),
    )
)
DRIVER_RESERVE = "driver and kernels"  # the part of a GPU that is taken outside the engine's own allocations
GRAPHS_RESERVE = "graphs"


class BackendTraits:
    implementation: str  # "module:class" of the Backend
    runtime: Runtime | None = None  # through which it uses a GPU
    host: "BackendTraits | None" = None  # of the backend that computes what this one offloads, if it can
    kernels: Container[str] = ()  # the ops for which it does not use the default
    environment: Mapping[str, str] = MappingProxyType({})  # of the engine's process
    has_int16_cache = False  # a faster one, which the rotated formats then take by default
    # Buffers are carved from one allocation, but for those of `own_allocation_bytes` or more.
    alignment_bytes = 64
    page_bytes = 4096
    own_allocation_bytes: int | None = None
    most_shared_bytes: int | None = None  # beyond it, another shared allocation begins

    @property
    def on_gpu(self) -> bool:
        return self.runtime is not None

    def supports(self, op: str, layer: LayerKind | None) -> bool:
        """Whether it has a kernel for that op in such a layer. If not, the plan has room for the default."""
        return op in self.kernels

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

    def experts_scratch_bytes(self, experts: MoE, hidden: int, tokens: int, element_bytes: int) -> int:
        return 0

    def heads_scratch_bytes(self, tokens: int, heads: int, width: int) -> int:
        """For `multiply_heads`. `width` is a head's columns and rows together."""
        return 0

    def low_rank_scratch_bytes(self, tokens: int, rank: int) -> int:
        """For `add_low_rank`, with adapters of up to that rank."""
        return 0

    def sample_scratch_bytes(self, vocab_size: int, limits: Limits) -> int:
        return 0

    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        """A bound on what its kernels allocate themselves while one layer runs."""
        return 0


def default_temporary_bytes(head_dim: int, limits: Limits) -> int:
    """The slices of torch_ops.py in an allocator's segments, and one KV head's context in two types."""
    return 96 * MIB + limits.max_model_len * (12 * head_dim + 32)


def backend_traits(name: str) -> BackendTraits:
    from importlib.metadata import entry_points  # slow, and a plan for a GPU does not need it

    registered = entry_points(group="xpu_llm.backends")
    if name not in registered.names:
        known = ", ".join(sorted(registered.names)) or "none, since xpu-llm is not installed (pip install .)"
        raise InputError(f"There is no backend named {name!r}. Registered: {known}.")
    traits: BackendTraits = registered[name].load()
    return traits
