// From a matrix's bytes to a row's block of 32 weights. packing.py has the layout.
//
// A format is BITS, and one of: FLOATS of the type STORED; INTEGERS, perhaps with MINIMUMS; E4M3; E5M2;
// or a table of LEVELS. All but the first have a scale for each GROUP of columns. INTEGERS may also be looked up,
// in PAIRS or in a GRID. MXFP4 is such, with twice its levels, and has a scale for each block. A SUPER_BLOCK
// has one for each of a block's PARTS. Among ROTATED integers, the odd ones stand for ODD_STEP more.
#include "elements.h"

#define PANEL 16                        // rows
#define PIECE (BITS % 4 ? BITS : 4)     // words of one row that lie together
#define BLOCK_WORDS (BITS * PANEL)
#define LOW_BITS (BITS == 8 ? 8 : BITS < 4 ? 2 : 4)
#define HIGH_BITS (BITS - LOW_BITS)
#define ODD_STEP (1 << BITS >> 2)  // as in quant/levels.py
#if defined(PAIRS) || defined(GRID) || ROTATED || (SUPER_BLOCK && MINIMUMS)
#define IN_TOP_BITS 0
#else
#define IN_TOP_BITS INTEGERS
#endif

// What a decoded weight must be multiplied by: a power of two, so that it can wait until the end of a sum.
#if MXFP4
#define UNIT 0.5f
#elif SUPER_BLOCK && !IN_TOP_BITS
#define UNIT (1.0f / DIVISOR)
#elif INTEGERS && !ROTATED
#define UNIT (1.0f / (1 << (8 - BITS)))
#elif E5M2
#define UNIT 0x1p-15f
#else
#define UNIT 1.0f
#endif

// Those of four groups, so that they come in one load: each one's scale, and any minimum.
#if SUPER_BLOCK || ROTATED
typedef uint Headers;  // instead, two halves
#elif MINIMUMS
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
    uint field;  // of a super-block's
} Block;

#ifdef LEVELS
typedef float Entry;
constant Entry entries[] = {LEVELS};
#define TABLE_SIZE (1 << BITS)
#elif defined(PAIRS)
typedef uint Entry;  // the levels of a byte's two codes, one in each half
constant Entry entries[] = {PAIRS};
#define TABLE_SIZE 256
#else
typedef float Entry;
#define TABLE_SIZE 1
#endif

// Lanes look up different levels at once, which local memory does fastest.
INLINE void fill_table(local Entry *table) {
#if TABLE_SIZE > 1
    for (int code = get_local_id(0); code < TABLE_SIZE; code += ITEMS) table[code] = entries[code];
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
}

#if SUPER_BLOCK
#include "super_blocks.h"
#define HEADER_PIECES(groups) ceil_div((groups) * HEADER_HALVES, 2)
#else
#define PARTS 1
#define HEADER_PIECES(groups) ceil_div(groups, ROTATED ? 2 : 4)
INLINE float scale_of(Block block, int part) { return as_number(block.scale); }
INLINE float minimum_of(Block block, int part) { return as_number(block.minimum); }
#endif

INLINE Row row_of(global const uint *words, global const Headers *headers, int row, int columns) {
    const size_t panel = row / PANEL, groups = ceil_div(columns, GROUP);
    return (Row){
        words + panel * groups * (GROUP / BLOCK * BLOCK_WORDS) + row % PANEL * PIECE,
        headers + panel * HEADER_PIECES(groups) * PANEL + row % PANEL,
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
#if SUPER_BLOCK
    load_header(row.headers, index, &block);
#elif ROTATED
    // A turn of four blocks takes one load, and never picks among registers at run time, which is slow.
    const uint group = index / (GROUP / BLOCK);
    global const Headers *pair = row.headers + group / 2 * PANEL;
    block.scale.bits = GROUP == 4 * BLOCK ? ((global const ushort *)pair)[group % 2] : *pair >> group % 2 * 16;
#else
    const size_t group = index / (GROUP / BLOCK);
    const Headers headers = FLOATS ? (Headers)to_half(1) : row.headers[group / 4 * PANEL];
    block.scale.bits = headers[group % 4 * (1 + MINIMUMS)];
    if (MXFP4) block.scale.bits = (block.scale.bits >> index % 2 * 8 & 0xFF) << 7;
    block.minimum.bits = headers[group % 4 * (1 + MINIMUMS) + MINIMUMS];
#endif
    return block;
}

#if !FLOATS && !defined(GRID)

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

#ifdef PAIRS

INLINE int8 signed_bytes(Block block, local const Entry *table) {
    uint8 bytes;
    INNERMOST for (int i = 0; i < 4; i++) {
        const uchar4 codes = as_uchar4(block.words[i]);
        const uint early = table[codes.x] + 256 * table[codes.y], late = table[codes.z] + 256 * table[codes.w];
        bytes[i] = bitselect(late << 16, early, 0xFFFFu);
        bytes[4 + i] = bitselect(late, early >> 16, 0xFFFFu);
    }
    return as_int8(bytes);
}

#elif INTEGERS && !defined(GRID)

// IN_TOP_BITS, each code less the middle one is in the top bits of a signed byte. So no zero point is left.
INLINE int8 signed_bytes(Block block, local const Entry *table) {
    uint8 bytes;
    INNERMOST for (int quad = 0; quad < 8; quad++)
        bytes[quad] = quad_codes(block.words, quad, IN_TOP_BITS * (8 - BITS)) ^ (IN_TOP_BITS && BITS < 8 ? 0x80808080u : 0);
    return as_int8(bytes);
}

#endif

// A weight of the block, before its UNIT, scale and minimum.
INLINE float level_of(Block block, int column, local const Entry *table) {
#if FLOATS && BITS == 32
    return as_float(block.words[column]);
#elif FLOATS
    return as_number((STORED){as_ushort2(block.words[column / 2])[column % 2]});
#elif INTEGERS
    return as_char4(signed_bytes(block, table)[column / 4])[column % 4] + (IN_TOP_BITS && MINIMUMS ? 128 : 0);
#else
    const uint code = as_uchar4(quad_codes(block.words, column / 4, 0))[column % 4];
#if E4M3
    return e4m3_over_256(code);
#elif E5M2
    return from_half(code << 8);
#else
    return table[code];
#endif
#endif
}
