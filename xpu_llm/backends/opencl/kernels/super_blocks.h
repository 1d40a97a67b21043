// The decoder of the formats with super-blocks, whose bytes quant/super_blocks.py describes. A part of weights.h.

#define STEPS (1 + MINIMUMS)
#define HEADER_HALVES (STEPS + GROUP / BLOCK * FIELD_BITS / 16)
#define HIGH_INDEX_BITS (INDEX_BITS - 8)
#define FIRST_HIGH_BIT (PARTS * SCALE_BITS)
#define FIRST_DELTA (FIRST_HIGH_BIT + 4 * HIGH_INDEX_BITS)

INLINE void load_header(global const Headers *headers, uint index, Block *block) {
    const uint first = index / (GROUP / BLOCK) * HEADER_HALVES;
    const uint steps = headers[first / 2 * PANEL] >> first % 2 * 16;
    block->scale.bits = steps;
    block->minimum.bits = steps >> 16;
    block->field = 0;
#if FIELD_BITS
    const uint bit = (first + STEPS) * 16 + index % (GROUP / BLOCK) * FIELD_BITS;
    block->field = headers[bit / 32 * PANEL] >> bit % 32;
    if (16 % FIELD_BITS) block->field |= headers[(bit + FIELD_BITS - 1) / 32 * PANEL] << 1 << (31 - bit % 32);
#endif
}

// With the top bits that lie among its signs.
INLINE uint field_of(Block block) {
    if (!PARITY) return block.field;
    uint top = block.words[BITS - 1] >> 25 & 0x55;
    top = (top | top >> 1) & 0x33;
    return (block.field & ((1 << FIELD_BITS) - 1)) | ((top | top >> 2) & 15) << FIELD_BITS;
}

// The scales of the parts, and then any minimums.
INLINE uint multiple_of(Block block, int place) { return field_of(block) >> place * SCALE_BITS & ((1 << SCALE_BITS) - 1); }

INLINE float scale_of(Block block, int part) {
    const int multiple = multiple_of(block, part);
#if SCALES_E4M3
    return as_number(block.scale) * (multiple < 8 ? (float)multiple : as_float((multiple << 20) + (129 << 23)));
#else
    return as_number(block.scale) * (SCALES_ODD ? 2 * multiple + 1 : multiple - (SCALES_SIGNED << SCALE_BITS) / 2);
#endif
}

INLINE float minimum_of(Block block, int part) { return -as_number(block.minimum) * multiple_of(block, PARTS + part); }

#ifdef GRID

// A word for four columns: their sizes, or with deltas 128 more than their levels.
constant uint grid[] = {GRID};

INLINE int8 signed_bytes(Block block, local const Entry *table) {
    const uint field = field_of(block);
    uint signs = block.words[BITS - 1];
    if (PARITY) {  // flipping a parity's place by that of all eight leaves that of the seven
        uint parity = signs ^ signs << 16;
        parity ^= parity << 8;
        signs ^= (parity ^ parity << 1) & 0xAA000000;
    }
    uint8 bytes;
    INNERMOST for (int quad = 0; quad < 8; quad++) {
        const int place = quad * 4 / GRID_COLUMNS;
        const uint high = field >> (FIRST_HIGH_BIT + place * HIGH_INDEX_BITS) & ((1 << HIGH_INDEX_BITS) - 1);
        const uint index = as_uchar4(block.words[place / 4])[place % 4] | high << 8;
        const uint sizes = grid[GRID_COLUMNS == 4 ? index : 2 * index + quad % 2], ones = signs >> quad & 0x01010101;
        // No size is 0, so negating one carries nothing into the next.
        if (DELTAS) bytes[quad] = (sizes - (field >> (FIRST_DELTA + quad * DELTAS / 8) & 1) * 0x02020202) ^ 0x80808080;
        else bytes[quad] = (sizes ^ ((ones << 8) - ones)) + ones;
    }
    return as_int8(bytes);
}

#endif
