"""How each kind of device cuts the work. The GPUs' shapes were chosen by compiling; none has been timed."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Matmul:
    tokens: int
    rows: int
    columns: int
    warps: int
    threads_per_warp: int | None = None  # instead of the device's


@dataclass(frozen=True)
class AttentionTile:
    """For heads of up to 128 dimensions; larger heads take fewer keys. One query needs no matrix unit."""

    queries: int
    keys: int
    warps: int

    def for_heads_of(self, dim: int) -> "AttentionTile":
        """The sums of longer heads fit the registers only for fewer queries, over more warps."""
        if dim <= 256 or self.queries == 1:
            return self
        return replace(self, queries=16, warps=max(self.warps, 8))


@dataclass(frozen=True)
class Patch:
    rows: int
    columns: int
    warps: int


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
    logits: int
    logit_warps: int
    search_bits: int
    threads_per_warp: int | None = None  # Intel's compiler lets one choose
    unpacking_registers: int = 2  # `few` has so many times fewer rows with a second plane, minimum or table
    crowded_registers: int = 1  # the matrix unit takes so many times fewer columns where more would spill
    most_programs_across: int = 2**32 - 1  # on a grid's second and third axes; this is Level Zero's bound


NVIDIA = Tiles(
    matrix_unit=True,
    few=Matmul(2, 8, 128, 4),
    batch=Matmul(16, 32, 128, 4),
    prompt=Matmul(128, 128, 64, 8),
    decoding_attention=AttentionTile(16, 32, 4),
    prompt_attention=AttentionTile(64, 32, 4),
    convolution=Patch(16, 64, 4),
    state=Patch(128, 8, 1),
    busy_programs=512,
    row=1024,
    row_warps=4,
    logits=1024,
    logit_warps=16,
    search_bits=2,
    most_programs_across=65535,
)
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
    logits=4096,
    logit_warps=1,
    search_bits=8,
)
