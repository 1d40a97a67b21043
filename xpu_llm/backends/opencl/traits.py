"""What the planner knows of the OpenCL backend. No torch."""

from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import GIB, MIB, ceil_div, round_up
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import BLOCK_COLUMNS, Precision, WeightFormat
from xpu_llm.spec.backends import BASIC_OPS, DRIVER_RESERVE, BackendTraits

PANEL_ROWS = 16
SCRATCH_ALIGNMENT_BYTES = 128
MOST_TILE_TOKENS = 32  # of a product's work-item, which reads them all whatever the count
ROUNDED_BLOCK_BYTES = BLOCK_COLUMNS + 8  # with a scale and a sum
MOST_SPLIT_TOKENS = 32  # in a step whose attention is split across work-groups
KEY_TILE = 64
SAMPLING_CHUNK = 1024
SAMPLING_CHUNK_BYTES = 5 * SAMPLING_CHUNK + 32
_PARTS_PER_SIZE = 16


def header_piece_bytes(format: WeightFormat) -> int:
    """So many of a row's lie together: a word for super-blocks and rotated formats, else four groups'."""
    return 4 if format.super_block or format.is_rotated else 4 * format.group_bytes


def multiplies_bytes(format: WeightFormat) -> bool:
    """Then a product's input is rounded to bytes."""
    return format.fits_bytes or format.is_rotated


def padded_columns(format: WeightFormat, columns: int) -> int:
    """Of a product's input. The transform fills a rotated group's padding."""
    return round_up(columns, (format.is_rotated and format.group_size) or BLOCK_COLUMNS)


def prepared_bytes(tokens: int, columns: int, block_bytes: int) -> int:
    return round_up(tokens, MOST_TILE_TOKENS) * ceil_div(columns, BLOCK_COLUMNS) * block_bytes


def context_parts(context: int) -> int:
    """As attention.cl cuts it."""
    tile = (context - 1) // KEY_TILE
    doublings = (tile // _PARTS_PER_SIZE + 1).bit_length() - 1
    return _PARTS_PER_SIZE * doublings + (tile - _PARTS_PER_SIZE * ((1 << doublings) - 1) >> doublings) + 1


def expert_places(experts: MoE, tokens: int, tile: int) -> int:
    """Each expert's tokens fill whole tiles."""
    pairs = tokens * experts.active
    return round_up(pairs + min(experts.held, pairs) * (tile - 1), MOST_TILE_TOKENS)


class OpenClTraits(BackendTraits):
    implementation = "xpu_llm.backends.opencl.backend:OpenClBackend"
    runtime = "OpenCL"
    host = CPU
    kernels = BASIC_OPS
    # Intel's driver gives large allocations pages of 2 MiB, so small buffers share one.
    alignment_bytes = 512
    page_bytes = 2 * MIB
    own_allocation_bytes: int = 10 * MIB
    most_shared_bytes: int = 2 * GIB  # below every GPU's cap on one allocation

    def activation_dtype(self, precision: Precision) -> str:
        return precision.dtype

    def matrix_bytes(self, format: WeightFormat, rows: int, columns: int) -> int:
        size = format.group_size or BLOCK_COLUMNS
        headers = ceil_div(columns, size) * format.group_bytes if format.group_size else 0
        row_bytes = round_up(columns, size) * format.bits // 8 + round_up(headers, header_piece_bytes(format))
        return round_up(rows, PANEL_ROWS) * row_bytes

    def device_reserves(self, limits: Limits) -> dict[str, int]:
        return {DRIVER_RESERVE: 256 * MIB}  # an allowance for the context, page tables and kernels

    def cache_slots(self, tokens: int) -> int:
        return round_up(tokens, 16)  # so that every head of an int8 cache is aligned

    def linear_scratch_bytes(self, format: WeightFormat, tokens: int, columns: int) -> int:
        # A gated product writes the next one's input while it reads its own. In float32 it does not.
        block_bytes = 2 * ROUNDED_BLOCK_BYTES if multiplies_bytes(format) else 4 * BLOCK_COLUMNS
        return prepared_bytes(tokens, padded_columns(format, columns), block_bytes) + SCRATCH_ALIGNMENT_BYTES

    def attention_scratch_bytes(self, attention: Attention, limits: Limits) -> int:
        # Each part of a query's context has its sums, a maximum and a weight; a work-group has a counter.
        tokens = min(MOST_SPLIT_TOKENS, limits.max_num_batched_tokens)
        part_floats = context_parts(limits.blocks_per_request * limits.block_size) * (attention.head_dim + 2)
        prepared = prepared_bytes(tokens, attention.query_width, 4 * BLOCK_COLUMNS)
        return 4 * tokens * attention.query_heads * (part_floats + 2) + prepared + 3 * SCRATCH_ALIGNMENT_BYTES

    def experts_scratch_bytes(self, experts: MoE, hidden: int, tokens: int, element_bytes: int) -> int:
        # A place's result replaces its input. Its activated row is held twice, and it has a routing.
        # Two blocks leave room for the padding of a rotated group.
        hidden, width = (
            round_up(max(own, 2 * BLOCK_COLUMNS), BLOCK_COLUMNS) for own in (hidden, experts.width)
        )
        columns = hidden + 2 * width
        places = expert_places(experts, tokens, MOST_TILE_TOKENS)
        return places * (element_bytes * columns + 20) + 9 * SCRATCH_ALIGNMENT_BYTES

    def low_rank_scratch_bytes(self, tokens: int, rank: int) -> int:
        return 4 * tokens * rank

    def sample_scratch_bytes(self, vocab_size: int, limits: Limits) -> int:
        return limits.logit_rows * ceil_div(vocab_size, SAMPLING_CHUNK) * SAMPLING_CHUNK_BYTES


OPENCL = OpenClTraits()
