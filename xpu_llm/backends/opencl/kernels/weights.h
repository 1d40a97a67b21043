// From a matrix's bytes to a row's block of 32 weights. packing.py has the layout.
//
// A format is BITS, and one of: FLOATS of the type STORED; INTEGERS, perhaps with MINIMUMS; E4M3; E5M2;
// or a table of LEVELS. All but the first have a scale for each GROUP of columns. MXFP4 counts as INTEGERS,
// of twice its levels, and has a scale for each block.
#include "elements.h"

#define PANEL 16                        // rows
#define PIECE (BITS % 4 ? BITS : 4)     // words of one row that lie together
#define BLOCK_WORDS (BITS * PANEL)
#define LOW_BITS (BITS == 8 ? 8 : BITS < 4 ? 2 : 4)
#define HIGH_BITS (BITS - LOW_BITS)

// What a decoded weight must be multiplied by: a power of two, so that it can wait until the end of a sum.
#if MXFP4
#define UNIT 0.5f
#elif INTEGERS
#define UNIT (1.0f / (1 << (8 - BITS)))
#elif E5M2
#define UNIT 0x1p-15f
#else
#define UNIT 1.0f
#endif

// Those of four groups, so that they come in one load: each one's scale, and any minimum.
#if MINIMUMS
typedef ushort8 Headers;
#else
typedef ushort4 Headers;
#endif

typedef struct {
    global const uint *words;
    global const Headers *headers;
} Row;

typedef struct {
    uint words[BITS];
#if MXFP4
    t_bfloat16 scale, minimum;
#else
    t_float16 scale, minimum;
#endif
} Block;

INLINE Row row_of(global const uint *words, global const Headers *headers, int row, int columns) {
    const size_t panel = row / PANEL, groups = ceil_div(columns, GROUP);
    return (Row){
        words + panel * groups * (GROUP / BLOCK * BLOCK_WORDS) + row % PANEL * PIECE,
        headers + panel * ceil_div(groups, 4) * PANEL + row % PANEL,
    };
}

INLINE Block load_block(Row row, size_t index) {
    global const uint *first = row.words + index * BLOCK_WORDS;
    Block block;
#if PIECE == 4
    INNERMOST for (int i = 0; i < BITS / 4; i++) {
        const uint4 piece = *(global const uint4 *)(first + i * 4 * PANEL);
        INNERMOST for (int j = 0; j < 4; j++) block.words[4 * i + j] = piece[j];
    }
#else
    INNERMOST for (int i = 0; i < BITS; i++) block.words[i] = first[i];
#endif
    const size_t group = index / (GROUP / BLOCK);
    const Headers headers = FLOATS ? (Headers)to_half(1) : row.headers[group / 4 * PANEL];
    block.scale.bits = headers[group % 4 * (1 + MINIMUMS)];
    if (MXFP4) block.scale.bits = (block.scale.bits >> index % 2 * 8 & 0xFF) << 7;
    block.minimum.bits = headers[group % 4 * (1 + MINIMUMS) + MINIMUMS];
    return block;
}

#if !FLOATS

// Four codes' bits from one of the planes of bit_planes.py, each in its byte and shifted by `up`.
INLINE uint plane_bits(const uint *plane, int width, int quad, int up) {
    const int down = quad / width * width - up;
    const uint word = plane[quad % width];
    return (down >= 0 ? word >> down : word << -down) & ((1u << width) - 1) * 0x01010101u << up;
}

INLINE uint quad_codes(const uint *words, int quad, int up) {
    uint codes = plane_bits(words, LOW_BITS, quad, up);
#if HIGH_BITS
    codes |= plane_bits(words + LOW_BITS, HIGH_BITS, quad, up + LOW_BITS);
#endif
    return codes;
}

#endif

#if MXFP4

// The sizes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12.
INLINE uint doubled_levels(uint codes) {
    const uint ones = 0x01010101u, is_large = codes >> 2 & ones, is_negative = codes >> 3 & ones;
    const uint sizes = (codes & 7 * ones) + (codes & 3 * is_large) + 2 * (codes & codes >> 1 & is_large);
    return ((sizes ^ 0x7F * is_negative) + is_negative) ^ is_negative << 7;
}

INLINE int8 signed_bytes(const uint *words) {
    uint8 bytes;
    INNERMOST for (int quad = 0; quad < 8; quad++) bytes[quad] = doubled_levels(quad_codes(words, quad, 0));
    return as_int8(bytes);
}

#elif INTEGERS

// Each code less the middle one, in the top bits of a signed byte. So no zero point is left to subtract.
INLINE int8 signed_bytes(const uint *words) {
    uint8 bytes;
    INNERMOST for (int quad = 0; quad < 8; quad++)
        bytes[quad] = quad_codes(words, quad, 8 - BITS) ^ (BITS < 8 ? 0x80808080u : 0);
    return as_int8(bytes);
}

#endif

#ifdef LEVELS
constant float all_levels[] = {LEVELS};
#define TABLE_SIZE (1 << BITS)
#else
#define TABLE_SIZE 1
#endif

// Lanes look up different levels at once, which local memory does fastest.
INLINE void fill_table(local float *table) {
#ifdef LEVELS
    for (int code = get_local_id(0); code < TABLE_SIZE; code += ITEMS) table[code] = all_levels[code];
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
}

// A weight of the block, before its UNIT, scale and minimum.
INLINE float level_of(const uint *words, int column, local const float *table) {
#if FLOATS && BITS == 32
    return as_float(words[column]);
#elif FLOATS
    return as_number((STORED){as_ushort2(words[column / 2])[column % 2]});
#else
    const uint code = as_uchar4(quad_codes(words, column / 4, 0))[column % 4];
#if MXFP4
    return (char)doubled_levels(code);
#elif INTEGERS
    return (BITS == 8 ? (char)code : (int)code - (MINIMUMS ? 0 : 1 << (BITS - 1))) * (1 / UNIT);
#elif E4M3
    return e4m3_over_256(code);
#elif E5M2
    return from_half(code << 8);
#else
    return table[code];
#endif
#endif
}
