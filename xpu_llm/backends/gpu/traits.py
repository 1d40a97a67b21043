"""What the planner knows of the GPU backend. No torch."""

from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.backends.triton.traits import TritonTraits
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import GIB, MIB, ceil_div
from xpu_llm.quant.formats import SYM_INT4, Precision, WeightFormat
from xpu_llm.spec.backends import DRIVER_RESERVE, GRAPHS_RESERVE, default_temporary_bytes


class GpuTraits(TritonTraits):
    """For XPU and CUDA alike. The reserves are allowances, not measurements."""

    implementation = "xpu_llm.backends.gpu.backend:GpuBackend"
    runtime = "torch"
    host = CPU
    # As torch's caching allocator rounds (c10/core/AllocatorConfig.h). Below 10 MiB it would put
    # buffers into segments of 20 MiB and waste up to half, so those share one allocation.
    alignment_bytes = 512
    page_bytes = 2 * MIB
    own_allocation_bytes: int = 10 * MIB
    most_shared_bytes: int = 2 * GIB  # below every GPU's cap on one allocation

    def activation_dtype(self, precision: Precision) -> str:
        return precision.dtype

    def device_reserves(self, limits: Limits) -> dict[str, int]:
        # Users report 1.0 to 1.5 GiB outside torch on an Arc Pro B60.
        collectives = GIB // 2 if limits.parallel.ranks > 1 else 0
        return {DRIVER_RESERVE: 960 * MIB, GRAPHS_RESERVE: 64 * MIB, "collectives": collectives}

    def zero_point_bytes(self, format: WeightFormat, rows: int, columns: int) -> int:
        return rows * ceil_div(columns, format.group_size or 1) if format.name == SYM_INT4.name else 0

    def linear_scratch_bytes(self, format: WeightFormat, tokens: int, columns: int) -> int:
        # 2,048 rows of weights, expanded to 16 bits for a prompt.
        expanded = 2048 * columns * 2 if format.group_size else 0
        return max(expanded, super().linear_scratch_bytes(format, tokens, columns))

    def temporary_bytes(self, widest_activation: int, head_dim: int, limits: Limits) -> int:
        return default_temporary_bytes(head_dim, limits)  # any kernel may fail the self-check


GPU = GpuTraits()
