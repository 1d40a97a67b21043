"""NVIDIA's instructions that Triton has no words for, each with what the interpreter does in its place."""

import triton
import triton.language as tl

IS_COMPILED = tl.constexpr(isinstance(tl.sum, triton.JITFunction))

_NIBBLES = (
    "{ .reg .b32 even, odd, t; and.b32 even, $4, 0x0F0F0F0F; shr.b32 t, $4, 4; and.b32 odd, t, 0x0F0F0F0F;"
)
_MOVE_ODD_CODES = "".join(f"and.b32 t, {r}, 0x01010101; mad.lo.u32 {r}, t, 4, {r};" for r in ("even", "odd"))
_AS_HALVES = (
    "prmt.b32 t, even, odd, 0x5140; prmt.b32 $0, t, 0x64, 0x4140; prmt.b32 $1, t, 0x64, 0x4342;"
    "prmt.b32 t, even, odd, 0x7362; prmt.b32 $2, t, 0x64, 0x4140; prmt.b32 $3, t, 0x64, 0x4342; }"
)
PLAIN_HALVES = tl.constexpr(_NIBBLES + _AS_HALVES)
ROTATED_HALVES = tl.constexpr(_NIBBLES + _MOVE_ODD_CODES + _AS_HALVES)


@triton.jit
def execute(INSTRUCTION):
    """One that only orders kernels, which the interpreter runs in turn."""
    if IS_COMPILED:
        tl.inline_asm_elementwise(INSTRUCTION, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def add_two_products(total, pair, codes, IS_UPPER):
    """Of a pair's two signed halves, with the lower or the upper two bytes of `codes`."""
    if IS_COMPILED:
        total = tl.inline_asm_elementwise(
            "dp2a.hi.s32.u32 $0, $1, $2, $3;" if IS_UPPER else "dp2a.lo.s32.u32 $0, $1, $2, $3;",
            "=r,r,r,r", [pair, codes, total], dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        codes = codes >> 16 * IS_UPPER
        total += (pair << 16 >> 16) * (codes & 0xFF) + (pair >> 16) * (codes >> 8 & 0xFF)
    return total


@triton.jit
def move_odd_codes(codes, DISTANCE):
    """Four codes of a rotated format as unsigned levels. The compiler would take an instruction more."""
    odd = codes & 0x01010101
    if IS_COMPILED:
        distance = tl.full(codes.shape, DISTANCE, tl.int32)
        levels = tl.inline_asm_elementwise(
            "mad.lo.u32 $0, $1, $2, $3;",
            "=r,r,r,r", [odd, distance, codes], dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        levels = odd * DISTANCE + codes
    return levels


@triton.jit
def nibbles_as_halves(codes, IS_ROTATED):
    """For each byte a word with two float16: 1024 plus the unsigned level of either nibble."""
    if IS_COMPILED:
        pairs = tl.inline_asm_elementwise(
            ROTATED_HALVES if IS_ROTATED else PLAIN_HALVES,
            "=r,=r,=r,=r,r", [codes], dtype=tl.int32, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        pairs = codes.to(tl.int32) * 0x1001 & 0x000F000F
        pairs += (pairs & 0x00010001) * 4 * IS_ROTATED + 0x64006400
    return pairs
