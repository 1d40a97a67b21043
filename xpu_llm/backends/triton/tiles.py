"""How each kind of device cuts the work. NVIDIA's were timed on an H100, and Intel's only compiled."""

from dataclasses import dataclass, replace

from xpu_llm.backends.triton.options import Threads
from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant.formats import BLOCK_COLUMNS, WeightFormat

LEAST_DOT_SIZE = 16


def covering(size: int, least: int = 1) -> int:
    """The power of two that holds `size`, as a tile's side must be."""
    return max(least, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Matmul:
    tokens: int
    rows: int
    columns: int
    warps: int
    threads_per_warp: int | None = None  # instead of the device's
    registers: int | None = None

    @property
    def threads(self) -> Threads:
        return Threads(self.warps, self.threads_per_warp, registers=self.registers)


@dataclass(frozen=True)
class AttentionTile:
    """For heads of up to 128 dimensions; larger heads take fewer keys. One query needs no matrix unit."""

    queries: int
    keys: int
    warps: int
    stages: int | None = None

    def for_heads_of(self, dim: int) -> "AttentionTile":
        """The sums of longer heads fit the registers only for fewer queries, over more warps."""
        if dim <= 256 or self.queries == 1:
            return self
        return replace(self, queries=16, warps=max(self.warps, 8), stages=None)


@dataclass(frozen=True)
class Patch:
    rows: int
    columns: int
    warps: int


@dataclass(frozen=True)
class Stretch:
    columns: int
    warps: int


@dataclass(frozen=True)
class Halves:
    """For kernels/halves.py."""

    batch: Matmul
    narrow: Matmul  # instead of a prompt's tile, if that would make so few programs
    most_narrow_programs: int


@dataclass(frozen=True)
class Tiles:
    # Without one that Triton can use, the kernels multiply and sum, and all columns count lanes.
    matrix_unit: bool
    few: Matmul  # its columns count lanes, each with a word of codes or 8 floats; up to so many tokens
    batch: Matmul  # up to twice its tokens
    prompt: Matmul
    decoding_attention: AttentionTile
    prompt_attention: AttentionTile
    convolution: Patch  # tokens by channels
    state: Patch  # key by value dimensions; with more of the first, fewer of the second
    busy_programs: int  # contexts are cut into parts until there are so many programs
    row: int  # elements of one token at a time
    row_warps: int
    norm: Stretch
    preparing: Stretch  # of kernels/prepare.py
    logits: int
    logit_warps: int
    search_bits: int
    threads_per_warp: int | None = None  # Intel's compiler lets one choose
    unpacking_registers: int = 2  # `few` has so many times fewer rows with a second plane, minimum or table
    crowded_registers: int = 1  # the matrix unit takes so many times fewer columns where more would spill
    most_programs_across: int = 2**32 - 1  # on a grid's second and third axes; this is Level Zero's bound
    # The rest needs NVIDIA's instructions.
    integers: Matmul | None = None  # for kernels/integers.py, up to so many tokens; its columns count lanes
    halves: Halves | None = None
    overlaps: bool = False  # whether a graph's kernels may, as in kernels/overlap.py

    def for_norm(self, width: int) -> Stretch:
        columns = min(self.norm.columns, covering(width))
        return Stretch(columns, max(1, self.norm.warps * columns // self.norm.columns))

    def takes_integers(self, format: WeightFormat, tokens: int) -> bool:
        is_few = self.integers is not None and tokens <= self.integers.tokens
        return is_few and has_integer_levels(format)

    def for_integers(self, format: WeightFormat, outputs: int, columns: int) -> Matmul:
        tile, lanes = self.integers, columns // (16 if format.bits == 8 else 32)
        assert tile is not None
        rows, width, registers = tile.rows, min(tile.columns, covering(lanes)), None
        if lanes > 2 * tile.columns:
            # Such matrices have few rows, and narrow programs all fit on the GPU at once. With small
            # groups, more rows use more of each line of scales.
            rows *= 2 if (format.bits, format.group_size) == (4, BLOCK_COLUMNS) else 1
            width //= 2
        elif lanes <= tile.columns and format.bits == 4 and rows == self._within_grid(rows, outputs):
            registers = tile.registers
        warps = max(1, tile.warps * width // tile.columns)
        return Matmul(1, self._within_grid(rows, outputs), width, warps, registers=registers)

    def kind_of_matmul(self, tokens: int, tokens_per_matrix: int) -> Matmul:
        # Without a matrix unit, the empty places of a tile cost as much as tokens.
        if (tokens if self.matrix_unit else tokens_per_matrix) <= self.few.tokens:
            return self.few
        return self.batch if tokens_per_matrix <= 2 * self.batch.tokens else self.prompt

    def kind_of_linear(self, tokens: int, outputs: int, in_halves: bool) -> Matmul:
        kind = self.kind_of_matmul(tokens, tokens)
        if in_halves and self.halves is not None and kind is self.prompt:
            programs = ceil_div(tokens, kind.tokens) * ceil_div(outputs, kind.rows)
            return self.halves.narrow if programs <= self.halves.most_narrow_programs else kind
        return kind

    def fitted(
        self, kind: Matmul, format: WeightFormat, outputs: int, width: int, accumulators: int, in_halves: bool
    ) -> Matmul:
        """What one program takes of a matrix, so that it stays within its registers."""
        if in_halves and self.halves is not None and kind is self.batch:
            kind = self.halves.batch
        rows, columns = min(kind.rows, covering(outputs, LEAST_DOT_SIZE)), kind.columns
        is_float, is_few = format.group_size is None, kind is self.few
        if self.matrix_unit and not is_few:
            is_crowded = format.has_minimum or format.super_block or format.bits == 6
            is_crowded = is_crowded or (format.is_rotated and format.bits != 4)
            if kind is self.prompt and accumulators > 1:
                rows, is_crowded = max(LEAST_DOT_SIZE, rows // accumulators), True
            columns //= self.crowded_registers if is_crowded else 1
        else:
            columns *= 4 if format.bits == 8 else 8
            if not is_few:
                rows //= 2 if is_float or _unpacks_in_steps(format) else accumulators
            elif is_float:
                rows = max(1, rows // 4)  # a lane's floats take four times the registers of its word
            elif _unpacks_in_steps(format):
                rows = max(1, rows // self.unpacking_registers)
            if not self.matrix_unit and format.is_rotated and format.bits == 3:
                rows = max(1, rows // 2)
        rows, columns = self._within_grid(rows, outputs), min(columns, covering(width, 32))
        return replace(kind, tokens=1 if is_few else kind.tokens, rows=rows, columns=columns)

    def _within_grid(self, rows: int, outputs: int) -> int:
        return max(rows, covering(ceil_div(outputs, self.most_programs_across)))


def has_integer_levels(format: WeightFormat) -> bool:
    """Less a zero, which for a rotated format lies between two integers."""
    return format.is_integer or format.is_rotated


def _unpacks_in_steps(format: WeightFormat) -> bool:
    return format.bits not in (4, 8) or format.has_minimum or bool(format.levels or format.super_block)


NVIDIA = Tiles(
    matrix_unit=True,
    few=Matmul(2, 8, 128, 4),
    batch=Matmul(16, 32, 128, 4),
    prompt=Matmul(128, 128, 64, 8),
    decoding_attention=AttentionTile(16, 32, 4, stages=4),
    prompt_attention=AttentionTile(64, 32, 4),
    convolution=Patch(16, 64, 4),
    state=Patch(128, 8, 1),
    busy_programs=512,
    row=1024,
    row_warps=4,
    norm=Stretch(4096, 8),
    preparing=Stretch(128, 1),
    logits=1024,
    logit_warps=16,
    search_bits=2,
    most_programs_across=65535,
    integers=Matmul(2, 4, 128, 4, registers=64),
    halves=Halves(batch=Matmul(16, 32, 256, 4), narrow=Matmul(64, 32, 128, 4), most_narrow_programs=64),
)
HOPPER = replace(NVIDIA, overlaps=True)  # and later
# Arc B-series, Arc Pro B and Max.
INTEL_XE = Tiles(
    matrix_unit=True,
    few=Matmul(2, 8, 128, 8),
    batch=Matmul(16, 64, 32, 8),
    prompt=Matmul(64, 64, 32, 32),
    decoding_attention=AttentionTile(1, 16, 32),
    prompt_attention=AttentionTile(64, 16, 8),
    convolution=Patch(8, 64, 16),
    state=Patch(128, 16, 16),
    busy_programs=256,
    row=1024,
    row_warps=16,
    norm=Stretch(1024, 16),
    preparing=Stretch(512, 8),
    logits=1024,
    logit_warps=32,
    search_bits=2,
    threads_per_warp=16,
    crowded_registers=2,
)
_FOUR_TOKENS = Matmul(4, 8, 64, 8, threads_per_warp=8)  # with 16, each thread has too few registers
# There tl.dot runs without the matrix unit, far slower than multiplying and summing.
INTEL_A_SERIES = replace(
    INTEL_XE,
    matrix_unit=False,
    batch=_FOUR_TOKENS,
    prompt=_FOUR_TOKENS,
    prompt_attention=AttentionTile(1, 16, 16),
    unpacking_registers=4,
)
# Each operation costs the interpreter the same, whatever its size.
INTERPRETER = Tiles(
    matrix_unit=True,
    few=Matmul(0, 1, 1, 1),
    batch=Matmul(16, 1024, 512, 1),
    prompt=Matmul(256, 1024, 512, 1),
    decoding_attention=AttentionTile(16, 512, 1),
    prompt_attention=AttentionTile(256, 512, 1),
    convolution=Patch(256, 1024, 1),
    state=Patch(256, 256, 1),
    busy_programs=1,
    row=8192,
    row_warps=1,
    norm=Stretch(8192, 1),
    preparing=Stretch(8192, 1),
    logits=4096,
    logit_warps=1,
    search_bits=8,
)
