"""What the planner knows of the CPU backend. No torch."""

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.spec.backends import BASIC_OPS, BackendTraits


def _rounded_bytes(columns: int) -> int:
    """Each 32 activations have their codes, a scale and up to two offsets. Rotated ones are padded to 64."""
    return ceil_div(columns, 64) * 2 * 44


class CpuTraits(BackendTraits):
    """The sizes of csrc/layout.h. Each op checks its scratch against the library's own figure."""

    implementation = "xpu_llm.backends.cpu.backend:CpuBackend"
    kernels = BASIC_OPS - {"add"}  # which only a GPU needs
    has_int16_cache = True
    panel_rows = 32

    def matrix_bytes(self, format: WeightFormat, rows: int, columns: int) -> int:
        return format.matrix_bytes(round_up(rows, self.panel_rows), columns)

    def cache_slots(self, tokens: int) -> int:
        return round_up(tokens, 16)

    def linear_scratch_bytes(self, format: WeightFormat, tokens: int, columns: int) -> int:
        return tokens * _rounded_bytes(columns) if format.group_size else 0

    def attention_scratch_bytes(self, attention: Attention, limits: Limits) -> int:
        # Per thread 48 queries with their outputs and 128 keys with their values; then a task index.
        per_thread = 2 * (48 + 128) * round_up(attention.head_dim, 16) * 4
        return limits.threads * per_thread + (limits.sequences_per_step + 1) * 4

    def experts_scratch_bytes(self, experts: MoE, hidden: int, tokens: int, element_bytes: int) -> int:
        # Per pair of a token and an expert: its routing, three rows of floats and a rounded row.
        pairs, rounded = tokens * experts.active, _rounded_bytes(max(hidden, experts.width))
        return pairs * (24 + 4 * (hidden + 3 * experts.width) + rounded) + 4 * experts.count + 8 * 64

    def heads_scratch_bytes(self, tokens: int, heads: int, width: int) -> int:
        return tokens * heads * (4 * width + 12)

    def low_rank_scratch_bytes(self, tokens: int, rank: int) -> int:
        # Per token its place among its adapter's, the start of a group, and its first product.
        return 4 * (tokens * (rank + 2) + 1)

    def sample_scratch_bytes(self, vocab_size: int, limits: Limits) -> int:
        # Per thread a weight and a count for each token.
        return limits.threads * round_up(vocab_size, 16) * 8


CPU = CpuTraits()
