// Adds the products of a few of a row's blocks to the sums of TOKENS tokens. Each kind of format has its `add_blocks`.
#include "weights.h"
#if DPAS
#include "matrix_unit.h"
#endif

#define STEP (TOKENS < 8 ? 1 : 8)  // tokens that are multiplied at once: the tile of the prepared ones
#define SPAN (ROTATED ? GROUP / BLOCK : 1)  // blocks that are summed before a scale is applied

typedef struct {
    global const uchar *blocks;
    global const float *scales;
    global const float *sums;
    int stride;  // from one STEP of tokens to the next, in blocks
} Tokens;

#if INTEGERS

INLINE int dot_bytes(int8 x, int8 weights, int sum) {
    INNERMOST for (int quad = 0; quad < 8; quad++) {
#if DP4A
        sum += dot_4x8packed_ss_int(as_uint(x[quad]), as_uint(weights[quad]));
#else
        INNERMOST for (int up = 0; up < 32; up += 8) sum += (x[quad] << up >> 24) * (weights[quad] << up >> 24);
#endif
    }
    return sum;
}

#endif

#if ROTATED

// A group's integer sum takes its token's pair of rotation.h, and its own scale.
INLINE float add_scaled(int dot, float2 pair, Block own, float sum) { return fma(fma((float)dot, pair.x, pair.y), scale_of(own, 0), sum); }

#if STEP == 1 && (DPAS || DP4A)

// For few tokens, a second product with the odd codes takes fewer instructions than adding their step to the weights.
INLINE void add_blocks(const Block *own, int count, Tokens x, size_t block, local const Entry *table, float *sums) {
    global const int8 *codes = (global const int8 *)x.blocks + block;
    global const float2 *pairs = (global const float2 *)x.scales + block / SPAN;
    UNROLLED for (int group = 0; group < count / SPAN; group++) {
        int dots[TOKENS] = {0};
        UNROLLED for (int is_odd = 1; is_odd >= 0; is_odd--) {
            UNROLLED for (int t = 0; t < TOKENS; t++) dots[t] *= ODD_STEP;
            UNROLLED for (int i = group * SPAN; i < (group + 1) * SPAN; i++) {
                const int8 weights = signed_bytes(own[i], table) & (is_odd ? 0x01010101 : -1);
                UNROLLED for (int t = 0; t < TOKENS; t++) {
#if DPAS  // after the last block, the scratch goes on
                    dots[t] = dpas_bytes(load_four_shares(codes + (size_t)t * x.stride)[i], weights, dots[t]);
#else
                    dots[t] = dot_bytes(codes[(size_t)t * x.stride + i], weights, dots[t]);
#endif
                }
            }
        }
        UNROLLED for (int t = 0; t < TOKENS; t++)
            sums[t] = add_scaled(dots[t], pairs[(size_t)t * (x.stride / SPAN) + group], own[group * SPAN], sums[t]);
    }
}

#else

// The blocks are one group.
INLINE void add_blocks(const Block *own, int count, Tokens x, size_t block, local const Entry *table, float *sums) {
    int8 weights[SPAN];
    UNROLLED for (int i = 0; i < SPAN; i++) {
        weights[i] = signed_bytes(own[i], table);
        weights[i] += (weights[i] & 0x01010101) * ODD_STEP;
    }
    UNROLLED for (int step = 0; step < TOKENS / STEP; step++) {
        global const int8 *codes = (global const int8 *)x.blocks + (size_t)step * x.stride + block * STEP;
        global const float2 *pairs = (global const float2 *)x.scales + (size_t)step * (x.stride / SPAN) + block / SPAN * STEP;
        int8 dots = 0;
        UNROLLED for (int i = 0; i < SPAN; i++) {
#if DPAS
            dots = dpas_bytes(load_shares(codes + i * STEP), weights[i], dots);
#else
            UNROLLED for (int t = 0; t < STEP; t++) dots[t] = dot_bytes(codes[i * STEP + t], weights[i], dots[t]);
#endif
        }
        UNROLLED for (int t = 0; t < STEP; t++) sums[step * STEP + t] = add_scaled(dots[t], pairs[t], own[0], sums[step * STEP + t]);
    }
}

#endif

#elif INTEGERS

// `minimum` is that of all the block's columns.
INLINE void add_bytes(int8 weights, float scale, float minimum, Tokens x, size_t block, float *sums) {
    UNROLLED for (int step = 0; step < TOKENS / STEP; step++) {
        const size_t first = (size_t)step * x.stride + block * STEP;
        global const int8 *codes = (global const int8 *)x.blocks + first;
#if DPAS && STEP == 8
        const int8 dots = dpas_bytes(load_shares(codes), weights, (int8)0);
#endif
        UNROLLED for (int t = 0; t < STEP; t++) {
#if DPAS && STEP == 8
            const int dot = dots[t];
#elif DPAS
            const int dot = dpas_bytes(load_share(codes), weights, 0);
#else
            const int dot = dot_bytes(codes[t], weights, 0);
#endif
            float *sum = sums + step * STEP + t;
            *sum = fma((float)dot, scale * x.scales[first + t], *sum);
            if (MINIMUMS && PARTS == 1) *sum = fma(minimum, x.sums[first + t], *sum);
        }
    }
}

INLINE void add_block(Block own, Tokens x, size_t block, local const Entry *table, float *sums) {
    const int8 weights = signed_bytes(own, table);
#if PARTS == 1
    const float scale = scale_of(own, 0), minimum = minimum_of(own, 0);
    add_bytes(weights, scale, IN_TOP_BITS ? fma(scale, 1 << (BITS - 1), minimum) * (1 / UNIT) : minimum, x, block, sums);
#elif MINIMUMS  // Q2_K's codes times their scales fit in bytes, and its minimums are a second row of weights
    const int8 scales = (int8)((int4)multiple_of(own, 0), (int4)multiple_of(own, 1));
    const int8 minimums = (int8)((int4)multiple_of(own, 2), (int4)multiple_of(own, 3)) * 0x01010101;
    add_bytes(weights * scales, as_number(own.scale), 0, x, block, sums);
    add_bytes(minimums, -as_number(own.minimum), 0, x, block, sums);
#else
    add_bytes((int8)(weights.lo, (int4)0), scale_of(own, 0), 0, x, block, sums);
    add_bytes((int8)((int4)0, weights.hi), scale_of(own, 1), 0, x, block, sums);
#endif
}

#else

typedef ALIGNED_RUN(OPERAND) Run;

INLINE void add_block(Block own, Tokens x, size_t block, local const Entry *table, float *sums) {
    // A block of a grouped format is summed by itself, to be scaled.
    float block_sums[FLOATS ? 1 : TOKENS], *dots = FLOATS ? sums : block_sums;
    UNROLLED for (int t = 0; !FLOATS && t < TOKENS; t++) dots[t] = 0;
    UNROLLED for (int run = 0; run < 2; run++) {
#if DPAS && FLOATS  // they have the operands' type
        const int8 weights = as_int8(vload8(run, own.words));
#elif DPAS
        ushort16 levels;
        UNROLLED for (int i = 0; i < 16; i++) levels[i] = TO(OPERAND, level_of(own, 16 * run + i, table)).bits;
        const int8 weights = as_int8(levels);
#else
        float weights[16];
        UNROLLED for (int i = 0; i < 16; i++) weights[i] = level_of(own, 16 * run + i, table);
#endif
        UNROLLED for (int step = 0; step < TOKENS / STEP; step++) {
            global const Run *runs = (global const Run *)x.blocks + 2 * ((size_t)step * x.stride + block * STEP) + run * STEP;
#if DPAS && STEP == 8
            vstore8(dpas_floats(load_shares(runs), weights, vload8(step, dots)), step, dots);
#elif DPAS
            dots[step] = dpas_floats(load_share(runs), weights, dots[step]);
#else
            UNROLLED for (int t = 0; t < STEP; t++) {
                const Run inputs = runs[t];
                float dot = dots[step * STEP + t];
                INNERMOST for (int i = 0; i < 16; i++) dot = fma(as_number(inputs.at[i]), weights[i], dot);
                dots[step * STEP + t] = dot;
            }
#endif
        }
    }
    UNROLLED for (int t = 0; !FLOATS && t < TOKENS; t++) sums[t] = fma(dots[t], as_number(own.scale), sums[t]);
}

#endif

#if !ROTATED
INLINE void add_blocks(const Block *own, int count, Tokens x, size_t block, local const Entry *table, float *sums) {
    UNROLLED for (int i = 0; i < count; i++) add_block(own[i], x, block + i, table, sums);
}
#endif
